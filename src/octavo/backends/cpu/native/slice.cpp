#include "slice.h"

#include "bytes.h"
#include "codes.h"
#include "partition.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kPackedRows = std::min(kRows, 4);  // up to so many decode their weights in registers

// A `Crowded` tile is one of many on its slice, and so has little to fetch.
template <class S, int R, bool Crowded = false>
NOINLINE __attribute__((flatten)) void multiply(const Slice& slice) {
  constexpr int C = std::min(tile_width(R), 2);
  constexpr bool kFixed = S::kEncoding == Encoding::kInt16;
  const char* weights = slice.weights + (kFixed ? kPanel * 4 : 0);
  constexpr int kPairBytes = 2 * S::kBytes;
  Streams streams(slice.ahead, slice.depth * (Crowded ? kStreams * 2 / C : kPairBytes / kLine));
  for (int half = 0; half < 2; half += C) {
    const char* const microtiles[2] = {weights + half * S::kStepBytes, weights + S::kStepBytes};
    Tile<S, R, C> tile;
    if constexpr (kFixed) {
      tile.clear();
    } else {
      slice.resume ? tile.resume(slice.sums + half * kSide, kPanel) : tile.clear();
    }
    auto fetch = [&](int bytes) {
      if constexpr (R > 2 && !Crowded) {
        UNROLLED (int i = 0; i < bytes; i += kLine) streams.fetch();
      }
    };
    for (int microtile = 0; microtile < slice.depth; ++microtile) {
      UNROLLED (int i = 0; i < Crowded * kStreams; ++i) streams.fetch();
      tile.template add<2>(slice.operand + microtile * tile.kOperandBytes, microtiles,
                           size_t(microtile) * kPairBytes, fetch);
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
  Streams streams(slice.ahead,
                  slice.depth * C::kPairBytes / kLine + slice.depth / run * kPasses * kStreams);
  for (int column = 0; column < kPanel; column += V * kLanes) {
    const char *a = slice.operand, *from = slice.weights + kPanel * 4;
    Bits sums[R][V] = {};
    for (int done = 0; done < slice.depth; done += run) {
      typename C::Fixed readers[V];
      UNROLLED (int v = 0; v < V; ++v) readers[v].start(from, column + v * kLanes);
      UNROLLED (int i = 0; i < kStreams; ++i) streams.fetch();
      from += header_bytes;
      for (int microtile = 0; microtile < run;
           ++microtile, from += C::kPairBytes, a += kRows * kSide * 2) {
        UNROLLED (int step = 0; step < kSide / 2; ++step) {
          constexpr int each = kFetched / (kSide / 2);
          if (step * each % kLine == 0) streams.fetch();
          UNROLLED (int v = 0; v < V; ++v) {
            const Vec right = readers[v].read(from, step, column + v * kLanes);
            UNROLLED (int r = 0; r < R; ++r) {
              const Vec left = Vec(Bits{} + load<uint32_t>(a + (r * kSide + 2 * step) * 2));
              sums[r][v] = MicroTile<Encoding::kInt16, true>::dot(left, right, sums[r][v]);
            }
          }
        }
      }
    }
    add_fixed(slice, column, sums);
  }
}

}  // namespace

Kernel choose_kernel(const Matrix& w, int rows, int all) {
  if (w.in_bytes()) return byte_kernel(w, rows);
  Kernel kernel{};
  if (w.run && w.fixed() && all <= kPackedRows) {
    visit_codes(w, [&]<class C>(C) {
      with_rows<kPackedRows>(rows, [&](auto r) { kernel.run = multiply_packed<C, r()>; });
    });
    return kernel;
  }
  auto choose = [&]<class S>(S) {
    with_rows<kRows>(rows, [&](auto r) { kernel.run = multiply<S, r()>; });
    // Enough tiles to fetch a line a stream and micro-tile.
    const bool crowded = std::min(all, block_rows(all)) / kRows * kStreams * kLine >= 2 * S::kBytes;
    if (rows == kRows && crowded) kernel.run = multiply<S, kRows, true>;
  };
  w.fixed() ? choose(MicroTile<Encoding::kInt16, true>{})
            : w.unpacked().visit<Encoding::kFloat16, !kHasAmx>(choose);
  kernel.unpacked = w.run;
  return kernel;
}

}  // namespace OCTAVO_ISA
