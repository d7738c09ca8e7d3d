#include "rows.h"

#include <cmath>

namespace OCTAVO_ISA {
namespace {

// Rows in a task: whole tiles, so that no two threads write one cache line of an operand.
constexpr int kGrain = round_up(24, kRows);

// Calls put(offset, values) up to a multiple of 16. `from` is padded with zeros that far.
template <class Put>
INLINE void normalize(const float* from, const Norm& norm, int row, const Put& put) {
  const int size = norm.size, padded = round_up(size, kSide), whole = size / kLanes * kLanes;
  const float *weight = norm.weight, *bias = norm.bias;
  Vec sum{}, squares{};
  for (int i = 0; bias && i < padded; i += kLanes) sum += load(from + i);
  const float mean = sum_of(sum) / size;
  for (int i = 0; i < whole; i += kLanes) {
    Vec centred = load(from + i) - mean;
    squares = fma(centred, centred, squares);
  }
  float total = sum_of(squares);
  for (int i = whole; i < size; ++i) total += (from[i] - mean) * (from[i] - mean);
  const float variance = norm.mean_squares.data ? *norm.mean_squares.row(row) : total / size;
  const float scale = 1 / std::sqrt(variance + norm.epsilon);
  for (int i = 0; i < padded; i += kLanes) {
    Vec y = (load(from + i) - mean) * scale * load(weight + i);
    put(i, bias ? y + load(bias + i) : y);
  }
}

}  // namespace

void embed(Pool& pool, std::span<const int> ids, const Matrix& table, int first, Rows out,
           const Lora* lora) {
  pool.run(int(ids.size()), 4, [&](int row) {
    std::fill_n(out.row(row), out.stride, 0.0f);
    const int id = ids[row] - first;
    if (id >= 0 && id < table.outputs) table.add_row(id, out.row(row));
  });
  pool.run(lora ? ceil_div(int(ids.size()), kRows) : 0, [&](int tile) {
    for (int column = 0; column < out.width; column += kPanel) {
      alignas(kLine) float extras[kRows * kPanel];
      const unsigned adapted = lora->expand(tile * kRows, column / kPanel, extras);
      for (int r = 0; r < kRows; ++r) {
        if (!(adapted >> r & 1)) continue;
        float* to = out.row(tile * kRows + r) + column;
        for (int i = 0; i < kPanel; i += kLanes)
          store(to + i, load(to + i) + load(extras + r * kPanel + i));
      }
    }
  });
}

void norm(Pool& pool, int rows, Rows x, const Norm& norm, Operand out, Rows copy) {
  pool.run(rows, kGrain, [=](int row) {
    auto put = [=](int i, Vec y) { out.put(out.at(row, i), y); };
    if (!copy.data) return normalize(x.row(row), norm, row, put);
    float* to = copy.row(row);
    normalize(x.row(row), norm, row, [=](int i, Vec y) { put(i, y), store(to + i, y); });
    copy.clear_padding(row);
  });
}

void norm(Pool& pool, int rows, Rows x, const Norm& norm, Rows out) {
  pool.run(rows, kGrain, [=](int row) {
    if (norm.size == x.width) {
      normalize(x.row(row), norm, row, [to = out.row(row)](int i, Vec y) { store(to + i, y); });
      return out.clear_padding(row);
    }
    thread_local Scratch scratch;
    const int size = norm.size, padded = round_up(size, kSide);
    float* part = scratch.get<float>(padded);
    for (int at = 0; at < x.width; at += size) {
      std::fill(std::copy_n(x.row(row) + at, size, part), part + padded, 0.0f);
      normalize(part, norm, row, [=](int i, Vec y) { store(part + i, y); });
      std::copy_n(part, size, out.row(row) + at);
    }
    out.clear_padding(row);
  });
}

void angles(Pool& pool, const Batch& step, std::span<const float> frequencies, float scale,
            Rows out) {
  pool.run(int(step.positions.size()), kGrain, [&](int row) {
    for (size_t i = 0; i < frequencies.size(); ++i) {
      const float angle = float(step.positions[row]) * frequencies[i];
      out.row(row)[i] = std::cos(angle) * scale;
      out.row(row)[frequencies.size() + i] = std::sin(angle) * scale;
    }
  });
}

void select(Pool& pool, std::span<const int> rows, Rows x, Rows out) {
  pool.run(int(rows.size()), kGrain,
           [=](int i) { std::copy_n(x.row(rows[i]), x.stride, out.row(i)); });
}

void select(Pool& pool, std::span<const int> rows, Operand x, Operand out) {
  pool.run(int(rows.size()), kGrain, [=](int i) { out.copy(i, x, rows[i]); });
}

}  // namespace OCTAVO_ISA
