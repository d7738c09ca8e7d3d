#include "slice.h"

#include "codes.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kLookAhead = 4096;  // bytes, for a lone tile that reads its slice in one pass
constexpr int kPackedRows = std::min(kRows, 4);

// Adds integer sums, for the outputs from `column` on, to the slice's floats.
template <int R, int V>
INLINE void add_fixed(const Slice& slice, int column, const Bits (&sums)[R][V]) {
  const char* weights = slice.weights;
  const float* units = slice.units;
  float* out = slice.sums + column;
  const bool resume = slice.resume;
  UNROLLED (int r = 0; r < R; ++r)
    UNROLLED (int v = 0; v < V; ++v) {
      float* to = out + r * kPanel + v * kLanes;
      const Vec y = to_floats(Ints(sums[r][v])) * load(weights + (column + v * kLanes) * 4);
      store(to, fma(y, splat(units[r]), resume ? load(to) : Vec{}));
    }
}

template <class S, int R>
NOINLINE void multiply(const Slice& slice) {
  constexpr int C = std::min(tile_width(R), 2);
  constexpr bool kFixed = S::kEncoding == Encoding::kInt16;
  const char* weights = slice.weights + (kFixed ? kPanel * 4 : 0);
  const bool streams = C == 2 && slice.alone;
  const char* ahead = streams ? weights + kLookAhead : slice.ahead;
  const int stride =
      streams ? S::kStepBytes : ceil_div(slice.ahead_bytes, 2 * S::kSteps * slice.depth);
  for (int half = 0; half < 2; half += C) {
    const char* const squares[2] = {weights + half * S::kStepBytes, weights + S::kStepBytes};
    const char* a = slice.operand;
    Tile<S, R, C> tile;
    if constexpr (kFixed) {
      tile.clear();
    } else {
      slice.resume ? tile.resume(slice.sums + half * kSide, kPanel) : tile.clear();
    }
    for (int square = 0; square < slice.depth; ++square, a += tile.kOperandBytes) {
      tile.template add<2>(a, squares, size_t(square) * 2 * S::kBytes, [&](int) {
        for (int i = 0; R > 2 && i < C; ++i, ahead += stride) __builtin_prefetch(ahead, 0, 2);
      });
    }
    if constexpr (kFixed) {
      add_fixed(slice, half * kSide, tile.sums);
    } else {
      tile.save(slice.sums + half * kSide, kPanel);
    }
  }
}

template <class C, int R>
NOINLINE void multiply_packed(const Slice& slice) {
  // As many vectors side by side as leave registers for their scales.
  constexpr int V = std::min(kPanel / kLanes, (R + 2) * 4 <= kAccumulators ? 4 : 2);
  const int run = slice.matrix.run, header_bytes = slice.matrix.header_bytes();
  constexpr int kPasses = kPanel / kLanes / V, kFetched = C::kPairBytes / kPasses;
  const char* ahead = kPasses == 1 ? slice.weights + kLookAhead : slice.ahead;
  for (int column = 0; column < kPanel; column += V * kLanes) {
    const char *a = slice.operand, *from = slice.weights + kPanel * 4;
    Bits sums[R][V] = {};
    for (int done = 0; done < slice.depth; done += run) {
      typename C::Fixed readers[V];
      UNROLLED (int v = 0; v < V; ++v) readers[v].start(from, column + v * kLanes);
      __builtin_prefetch(ahead, 0, 2);
      from += header_bytes, ahead += header_bytes / kPasses;
      for (int square = 0; square < run; ++square, from += C::kPairBytes, a += kRows * kSide * 2) {
        UNROLLED (int step = 0; step < kSide / 2; ++step) {
          constexpr int each = kFetched / (kSide / 2);
          if (step * each % kLine == 0) __builtin_prefetch(ahead + step * each, 0, 2);
          UNROLLED (int v = 0; v < V; ++v) {
            const Vec right = readers[v].read(from, step, column + v * kLanes);
            UNROLLED (int r = 0; r < R; ++r) {
              const Vec left = Vec(Bits{} + load<uint32_t>(a + (r * kSide + 2 * step) * 2));
              sums[r][v] = Square<Encoding::kInt16, true>::dot(left, right, sums[r][v]);
            }
          }
        }
        ahead += kFetched;
      }
    }
    add_fixed(slice, column, sums);
  }
}

}  // namespace

Kernel plain_kernel(const Matrix& w, int rows) {
  Kernel kernel = nullptr;
  auto choose = [&]<class S>(S) {
    with_rows<kRows>(rows, [&](auto r) { kernel = multiply<S, r()>; });
  };
  w.fixed ? choose(Square<Encoding::kInt16, true>{})
          : w.unpacked().visit<Encoding::kFloat16>(choose);
  return kernel;
}

Kernel packed_kernel(const Matrix& w, int rows) {
  Kernel kernel = nullptr;
  if (!w.run || !w.fixed || rows > kPackedRows) return kernel;
  visit_codes(w, [&]<class C>(C) {
    with_rows<kPackedRows>(rows, [&](auto r) { kernel = multiply_packed<C, r()>; });
  });
  return kernel;
}

}  // namespace OCTAVO_ISA
