#include "slice.h"

#include "bytes.h"
#include "partition.h"

namespace OCTAVO_ISA {
namespace {

// With `ManyRows`, many tiles share the fetching of the next slice.
template <class S, int R, bool ManyRows = false>
NOINLINE __attribute__((flatten)) void multiply(const Slice& slice) {
  constexpr int C = std::min(tile_width(R), 2);
  constexpr bool kFixed = S::kEncoding == Encoding::kInt16;
  const char* weights = slice.weights + (kFixed ? kPanel * 4 : 0);
  constexpr int kPairBytes = 2 * S::kBytes;
  Streams streams(slice.ahead, slice.depth * (ManyRows ? kStreams * 2 / C : kPairBytes / kLine));
  for (int half = 0; half < 2; half += C) {
    const char* const microtiles[2] = {weights + half * S::kStepBytes, weights + S::kStepBytes};
    Tile<S, R, C> tile;
    if constexpr (kFixed) {
      tile.clear();
    } else {
      slice.resume ? tile.resume(slice.sums + half * kSide, kPanel) : tile.clear();
    }
    auto fetch = [&](int bytes) {
      if constexpr (R > 2 && !ManyRows) {
        UNROLLED (int i = 0; i < bytes; i += kLine) streams.fetch();
      }
    };
    for (int microtile = 0; microtile < slice.depth; ++microtile) {
      UNROLLED (int i = 0; i < ManyRows * kStreams; ++i) streams.fetch();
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

}  // namespace

Kernel choose_kernel(const Matrix& w, int rows, int all) {
  if (w.in_bytes()) return choose_byte_kernel(w, rows, all);
  Kernel kernel{};
  auto choose = [&]<class S>(S) {
    with_rows<kRows>(rows, [&](auto r) { kernel.run = multiply<S, r()>; });
    // Enough tiles to fetch a line a stream and micro-tile.
    const bool many = std::min(all, block_rows(all)) / kRows * kStreams * kLine >= 2 * S::kBytes;
    if (rows == kRows && many) kernel.run = multiply<S, kRows, true>;
  };
  w.fixed() ? choose(MicroTile<Encoding::kInt16, true>{})
            : w.unpacked().visit<Encoding::kFloat16, !kHasAmx>(choose);
  kernel.unpacked = w.run;
  return kernel;
}

}  // namespace OCTAVO_ISA
