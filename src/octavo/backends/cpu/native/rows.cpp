#include "rows.h"

#include <cmath>

namespace OCTAVO_ISA {
namespace {

// Rows in a task: whole tiles, so that no two threads write one cache line of an operand.
constexpr int kGrain = 24;

}  // namespace

void embed(Pool& pool, const Batch& step, const Matrix& tokens, int first, const Matrix* positions,
           Rows out) {
  pool.run(int(step.tokens.size()), 4, [&](int row) {
    std::fill_n(out.row(row), out.stride, 0.0f);
    const int token = step.tokens[row] - first;
    if (token >= 0 && token < tokens.outputs) tokens.add_row(token, out.row(row));
    if (positions) positions->add_row(step.positions[row], out.row(row));
  });
}

void norm(Pool& pool, int rows, Rows x, const float* weight, const float* bias, float epsilon,
          Operand out) {
  const int padded = round_up(x.width, kSide), whole = x.width / kLanes * kLanes;
  pool.run(rows, kGrain, [=](int row) {
    const float* from = x.row(row);
    Vec sum{}, squares{};
    for (int i = 0; bias && i < padded; i += kLanes) sum += load(from + i);
    const float mean = sum_of(sum) / x.width;
    for (int i = 0; i < whole; i += kLanes) {
      Vec centred = load(from + i) - mean;
      squares = fma(centred, centred, squares);
    }
    float total = sum_of(squares);
    for (int i = whole; i < x.width; ++i) total += (from[i] - mean) * (from[i] - mean);
    const float scale = 1 / std::sqrt(total / x.width + epsilon);
    for (int i = 0; i < padded; i += kLanes) {
      Vec y = (load(from + i) - mean) * scale * load(weight + i);
      out.put(out.at(row, i), bias ? y + load(bias + i) : y);
    }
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

void select(std::span<const int> rows, Rows x, Rows out) {
  for (int i = 0; i < int(rows.size()); ++i) std::copy_n(x.row(rows[i]), x.stride, out.row(i));
}

void select(std::span<const int> rows, Operand x, Operand out) {
  for (int i = 0; i < int(rows.size()); ++i)
    for (int depth = 0; depth < x.width; depth += kSide)
      std::memcpy(out.at(i, depth), x.at(rows[i], depth), x.microtile_bytes() / kRows);
}

}  // namespace OCTAVO_ISA
