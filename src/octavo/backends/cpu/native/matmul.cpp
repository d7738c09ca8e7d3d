#include "matmul.h"

#include <cmath>

namespace OCTAVO_ISA {
namespace {

// A task's share of the operand, a slice of one panel and its sums stay in a level 2 cache.
constexpr int kTaskRows = 192;
constexpr int kTaskPanels = 8;
constexpr int kSliceBytes = 24 * 1024;  // of one strip
constexpr int kTasksPerThread = 4;

// Some of the depth of one panel, for one tile of rows.
struct Slice {
  const char *operand, *weights;
  size_t strip_bytes;
  int depth;
  // The tiles of a slice share the fetching of the next: each takes `ahead_step` bytes a square.
  const char* ahead;
  int ahead_step;
  bool resume;
  float* sums;  // [row][kPanel]
};

template <class S, int R>
NOINLINE void multiply(const Slice& slice) {
  constexpr int C = std::min(tile_width(R), 2);
  for (int first = 0; first < 2; first += C) {
    const char* strips[C];
    for (int c = 0; c < C; ++c) strips[c] = slice.weights + (first + c) * slice.strip_bytes;
    const char *a = slice.operand, *ahead = slice.ahead + first * slice.strip_bytes, *due = ahead;
    Tile<S, R, C> tile;
    slice.resume ? tile.resume(slice.sums + first * kSide, kPanel) : tile.clear();
    for (int square = 0; square < slice.depth; ++square, a += tile.kOperandBytes) {
      for (due += slice.ahead_step; ahead < due; ahead += kLine)
        for (int c = 0; c < C; ++c) __builtin_prefetch(ahead + c * slice.strip_bytes, 0, 2);
      tile.add(a, strips, size_t(square) * S::kBytes);
    }
    tile.save(slice.sums + first * kSide, kPanel);
  }
}

// Calls finish(row, panel, sums) once for each row of each panel.
template <class Finish>
void product(Pool& pool, int rows, const Operand& x, const Matrix& w, const Finish& finish) {
  if (rows == 0) return;
  using Kernel = void (*)(const Slice&);
  auto kernel_for = [&](int count) {
    Kernel kernel = nullptr;
    w.format.visit<Encoding::kFloat16>(
        [&]<class S>(S) { with_rows<kRows>(count, [&](auto r) { kernel = multiply<S, r()>; }); });
    return kernel;
  };
  const Kernel whole = kernel_for(kRows), last = kernel_for((rows - 1) % kRows + 1);

  const int bytes = square_bytes(w.format.encoding), depth = w.depth(), panels = w.panels();
  const int blocks = ceil_div(rows, kTaskRows),
            block_rows = round_up(ceil_div(rows, blocks), kRows);
  const int slices = rows <= kRows ? 1 : ceil_div(depth, kSliceBytes / bytes);
  const int slice_depth = ceil_div(depth, slices);
  const int widest = kTaskPanels * kTaskRows / block_rows;
  const int wanted =
      std::max(ceil_div(pool.threads() * kTasksPerThread, blocks), ceil_div(panels, widest));
  const int groups = std::min(panels, round_up(wanted, blocks == 1 ? pool.threads() : 1));

  pool.run(blocks * groups, [&](int task) {
    const int top = task / groups * block_rows, bottom = std::min(rows, top + block_rows);
    const int left = int64_t(task % groups) * panels / groups;
    const int right = int64_t(task % groups + 1) * panels / groups;
    const int tiles = ceil_div(bottom - top, kRows);
    thread_local Scratch scratch;
    float* sums = scratch.get<float>(kTaskRows * kTaskPanels * kPanel);
    auto weights = [&](int panel, int from) {
      return w.data + panel * 2 * w.strip_bytes() + size_t(from) * bytes;
    };
    for (int from = 0; from < depth; from += slice_depth) {
      const int to = std::min(depth, from + slice_depth);
      for (int panel = left; panel < right; ++panel) {
        Slice slice{nullptr, weights(panel, from), w.strip_bytes(), to - from, nullptr, 0, from > 0,
                    sums};
        const bool more = panel + 1 < right || to < depth;
        slice.ahead = panel + 1 < right ? weights(panel + 1, from) : weights(left, more ? to : 0);
        slice.ahead_step = more ? ceil_div(bytes, tiles) : 0;
        for (int row = top; row < bottom; row += kRows) {
          slice.operand = x.at(row, from * kSide);
          if (slices > 1) slice.sums = sums + ((panel - left) * block_rows + row - top) * kPanel;
          (row + kRows < rows ? whole : last)(slice);
          slice.ahead += slice.ahead_step * slice.depth;
          for (int r = 0; to == depth && r < std::min(kRows, bottom - row); ++r)
            finish(row + r, panel, slice.sums + r * kPanel);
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

}  // namespace

void linear(Pool& pool, int rows, Operand x, Matrix w, const float* bias, Rows out, bool add) {
  product(pool, rows, x, w, [=](int row, int panel, const float* sums) {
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
  product(pool, rows, x, w, [=](int row, int panel, const float* sums) {
    for (int i = 0, column = panel * step; i < step && column < padded; i += kLanes, column += kLanes) {
      Vec y = activate(activation, biased(sums + i, bias, column));
      if (w.gated) y *= biased(sums + kSide + i, bias, padded + column);
      out.put(out.at(row, column), y);
    }
  });
}

void Matrix::fill(Pool& pool, int first, int count, const char* rows) const {
  format.visit<Encoding::kFloat16>([&]<class S>(S) {
    pool.run(count, 4 * kSide, [&](int i) {
      const int row = (first + i) % results();
      const int strip = gated ? row / kSide * 2 + (first + i) / results() : row / kSide;
      auto* to = reinterpret_cast<typename S::Code*>(data + strip * strip_bytes());
      const char* from = rows + size_t(i) * inputs * S::kValueBytes;
      for (int k = 0; k < inputs; ++k)  // a strip is indexed like one tall square
        to[S::index(k, row % kSide)] = load<typename S::Code>(from + k * S::kValueBytes);
    });
  });
}

void Matrix::add_row(int row, float* to) const {
  format.visit<Encoding::kFloat16>([&]<class S>(S) {
    auto* strip = reinterpret_cast<const typename S::Code*>(data + row / kSide * strip_bytes());
    for (int k = 0; k < depth() * kSide; k += kLanes) {
      typename S::Code codes[kLanes];
      for (int i = 0; i < kLanes; ++i) codes[i] = strip[S::index(k + i, row % kSide)];
      Vec x[1];
      Square<S::kEncoding, false>::read(reinterpret_cast<const char*>(codes), 0, 0, x);
      store(to + k, load(to + k) + x[0]);
    }
  });
}

}  // namespace OCTAVO_ISA
