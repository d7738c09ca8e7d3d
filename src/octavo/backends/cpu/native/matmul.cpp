#include "matmul.h"

#include <cmath>

namespace OCTAVO_ISA {
namespace {

// A task's share of the operand, a slice of one panel and its sums stay in a level 2 cache.
constexpr int kTaskRows = 192;
constexpr int kTaskPanels = 8;
constexpr int kSliceBytes = 48 * 1024;
constexpr int kLookAhead = 4096;
constexpr int kTasksPerThread = 4;
constexpr size_t kLeastTaskBytes = 1 << 20;  // of weights, summed over tiles: streams start slowly

// Some of the depth of one panel, for one tile of rows.
struct Slice {
  const char *operand, *weights;
  int depth;
  const char* ahead;  // weights to fetch meanwhile: the tile's share, among `all_rows`
  int all_rows;
  bool resume;
  float* sums;  // [row][kPanel]
};

template <class S, int R>
NOINLINE void multiply(const Slice& slice) {
  constexpr int C = std::min(tile_width(R), 2);
  const char* ahead = slice.ahead;
  const int stride = ceil_div(C * S::kStepBytes * R, 2 * slice.all_rows);
  for (int half = 0; half < 2; half += C) {
    const char* const squares[2] = {slice.weights + half * S::kStepBytes,
                                    slice.weights + S::kStepBytes};
    const char* a = slice.operand;
    Tile<S, R, C> tile;
    slice.resume ? tile.resume(slice.sums + half * kSide, kPanel) : tile.clear();
    for (int square = 0; square < slice.depth; ++square, a += tile.kOperandBytes) {
      tile.template add<2>(a, squares, size_t(square) * 2 * S::kBytes, [&](int) {
        for (int i = 0; R > 2 && i < 2; ++i, ahead += stride) __builtin_prefetch(ahead, 0, 2);
      });
    }
    tile.save(slice.sums + half * kSide, kPanel);
  }
}

using Kernel = void (*)(const Slice&);

Kernel kernel_for(Format format, int rows) {
  Kernel kernel = nullptr;
  format.visit<Encoding::kFloat16>(
      [&]<class S>(S) { with_rows<kRows>(rows, [&](auto r) { kernel = multiply<S, r()>; }); });
  return kernel;
}

// For each row of each panel, calls fetch(row, panel), then makes the sums, then calls
// finish(row, panel, sums).
template <class Fetch, class Finish>
void product(Pool& pool, int rows, const Operand& x, const Matrix& w, const Fetch& fetch,
             const Finish& finish) {
  if (rows == 0) return;
  const Kernel whole = kernel_for(w.format, kRows),
               last = kernel_for(w.format, (rows - 1) % kRows + 1);
  const int bytes = 2 * square_bytes(w.format.encoding), depth = w.depth(), panels = w.panels();
  const int blocks = ceil_div(rows, kTaskRows),
            block_rows = round_up(ceil_div(rows, blocks), kRows);
  const int slices = rows <= kRows ? 1 : ceil_div(depth, kSliceBytes / bytes);
  const int slice_depth = ceil_div(depth, slices);
  const int widest = kTaskPanels * kTaskRows / block_rows;
  const size_t worth = w.bytes() * ceil_div(rows, kRows) / kLeastTaskBytes;
  const int tasks =
      int(std::clamp<size_t>(worth, pool.threads(), pool.threads() * kTasksPerThread));
  const int wanted = std::max(ceil_div(tasks, blocks), ceil_div(panels, widest));
  const int groups = std::min(panels, round_up(wanted, blocks == 1 ? pool.threads() : 1));
  auto weights = [&](int panel, int from) {
    return w.data + panel * w.panel_bytes() + size_t(from) * bytes;
  };

  pool.run(blocks * groups, [&](int task) {
    const int top = task / groups * block_rows, bottom = std::min(rows, top + block_rows);
    const int left = int64_t(task % groups) * panels / groups;
    const int right = int64_t(task % groups + 1) * panels / groups;

    thread_local Scratch scratch;
    float* sums = scratch.get<float>(kTaskRows * kTaskPanels * kPanel);
    for (int from = 0; from < depth; from += slice_depth) {
      const int to = std::min(depth, from + slice_depth);
      for (int panel = left; panel < right; ++panel) {
        // The tiles of a slice share the fetching of the next. A lone tile looks just ahead.
        const char* here = weights(panel, from);
        Slice slice{nullptr, here, to - from, here + kLookAhead, bottom - top, from > 0, sums};
        if (bottom - top > kRows && (panel + 1 < right || to < depth))
          slice.ahead = panel + 1 < right ? weights(panel + 1, from) : weights(left, to);
        for (int row = top; row < bottom; row += kRows) {
          const int done = to == depth ? std::min(kRows, bottom - row) : 0;
          for (int r = 0; r < done; ++r) fetch(row + r, panel);
          slice.operand = x.at(row, from * kSide);
          if (slices > 1) slice.sums = sums + ((panel - left) * block_rows + row - top) * kPanel;
          (row + kRows < rows ? whole : last)(slice);
          slice.ahead += size_t(bytes) * slice.depth * kRows / slice.all_rows;
          for (int r = 0; r < done; ++r) finish(row + r, panel, slice.sums + r * kPanel);
        }
      }
    }
  });
}

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp2(x * -kLog2E)); }

INLINE Vec activate(Activation activation, Vec x) {
  if (activation == Activation::kSilu) return x * sigmoid(x);
  if (activation == Activation::kGeluTanh)
    return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f)));
  if (activation == Activation::kRelu) return max(Vec{}, x);
  // The normal distribution's tail, by formula 26.2.17 of Abramowitz and Stegun.
  Vec t = 1 / fma(abs(x), splat(0.2316419f), splat(1)), series = splat(1.330274429f);
  for (float c : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    series = fma(series, t, splat(c));
  Vec tail = 0.3989422804f * exp2(x * x * (-kLog2E / 2)) * series * t;
  return x * (x < 0 ? tail : 1 - tail);
}

INLINE Vec biased(const float* sums, const float* bias, int column) {
  return bias ? load(sums) + load(bias + column) : load(sums);
}

// Where the first weight of a packed output is.
template <class S>
typename S::Code* column(const Matrix& w, int output) {
  char* square = w.data + output / kPanel * w.panel_bytes() + output / kSide % 2 * S::kStepBytes;
  return reinterpret_cast<typename S::Code*>(square) + S::index(0, output % kSide);
}

// How far from there the weight of an input below 16 is.
template <class S>
constexpr int place(int input) {
  constexpr int step = S::kStepBytes / S::kValueBytes;
  return S::index(input, 0) + S::index(input, 0) / step * step;
}

}  // namespace

void linear(Pool& pool, int rows, Operand x, Matrix w, const float* bias, Rows out, bool add) {
  auto fetch = [=](int row, int panel) {
    prefetch(out.row(row) + panel * kPanel, kPanel * sizeof(float));
  };
product(pool, rows, x, w, fetch, [=](int row, int panel, const float* sums) {
    float* to = out.row(row) + panel * kPanel;
UNROLL for (int i = 0; i < kPanel; i += kLanes) {
      Vec y = biased(sums + i, bias, panel * kPanel + i);
      store(to + i, add ? load(to + i) + y : y);
    }
  });
}

void expand(Pool& pool, int rows, Operand x, Matrix w, const float* bias, Activation activation,
            Operand out) {
  const int step = w.gated ? kSide : kPanel, padded = round_up(out.width, kSide);
  auto fetch = [=](int row, int panel) { prefetch(out.at(row, panel * step), kLine); };
product(pool, rows, x, w, fetch, [=](int row, int panel, const float* sums) { for (int i = 0, column = panel * step; i < step && column < padded; i += kLanes, column += kLanes) {
      Vec y = activate(activation, biased(sums + i, bias, column));
      if (w.gated) y *= biased(sums + kSide + i, bias, padded + column);
      out.put(out.at(row, column), y);
    }
  });
}

void Matrix::fill(Pool& pool, int first, int count, const char* rows) const {
  format.visit<Encoding::kFloat16>([&]<class S>(S) {
    pool.run(count, 2 * kPanel, [&](int i) {
      const int row = (first + i) % results(), width = inputs;
      auto* to = column<S>(*this, gated ? row / kSide * kPanel + (first + i) / results() * kSide + row % kSide : row);
      const char* from = rows + size_t(i) * width * S::kValueBytes;
      for (int k = 0; k < width; k += kSide, to += kSide * kPanel)
        UNROLL for (int j = 0; j < kSide; ++j)
          if (k + j < width) to[place<S>(j)] = load<typename S::Code>(from + (k + j) * S::kValueBytes);
    });
  });
}

void Matrix::add_row(int row, float* to) const {
  format.visit<Encoding::kFloat16>([&]<class S>(S) {
    const auto* from = column<S>(*this, row);
    for (int k = 0; k < inputs; k += kSide, from += kSide * kPanel) {
      typename S::Code codes[kSide];
      UNROLL for (int j = 0; j < kSide; ++j) codes[j] = from[place<S>(j)];
      for (int part = 0; part < kParts; ++part, to += kLanes) {
        Vec x[1];
        Square<S::kEncoding, false>::read(reinterpret_cast<const char*>(codes), 0, part, x);
        store(to, load(to) + x[0]);
      }
    }
  });
}

}  // namespace OCTAVO_ISA
