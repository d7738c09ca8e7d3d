// Attention's two matmuls on AMX: one tile of queries by four tiles of the cache at a time.
#ifdef __AMX_BF16__

#include "amx.h"
#include "span.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kHalfTile = kTileBytes / 2;

// Sums `depth` steps for each of `groups` groups of four tiles. source(group, step, tile, half)
// gives a micro-tile. If those are `whole` tiles as they lie, AMX reads them there. Else each step
// decodes the next one's, so that they are in the cache by the time that it loads them.
template <class S, class Source>
INLINE void multiply(const SpanMatmul& p, int groups, int depth, bool whole, Source source) {
  alignas(kLine) char decoded[2][kWidestTile][kTileBytes];
  Fetcher fetcher = p.fetcher;
  auto decode = [&](int group, int step, int side) {
    for (int tile = 0; tile < kWidestTile; ++tile) {
      UNROLLED (int half = 0; half < 2; ++half) {
        fetcher(S::kBytes);
        S::decode(source(group, step, tile, half), decoded[side][tile] + half * kHalfTile);
      }
    }
  };
  if (!whole) decode(0, 0, 0);
  for (int group = 0, side = 0; group < groups; ++group) {
    clear_sums();
    for (int step = 0; step < depth; ++step, side ^= 1) {
      const bool last = step + 1 == depth;
      if (whole) {
        fetcher(kWidestTile * kLine);
      } else if (!last || group + 1 < groups) {
        decode(group + last, last ? 0 : step + 1, side ^ 1);
      }
      auto right = [&](int tile) {
        return whole ? source(group, step, tile, 0) : decoded[side][tile];
      };
      load_tile<4>(p.operand + step * kTileBytes, kLine);
      load_tile<6>(right(0), kLine);
      multiply_tiles<0, 4, 6>();
      load_tile<7>(right(1), kLine);
      multiply_tiles<1, 4, 7>();
      load_tile<6>(right(2), kLine);
      multiply_tiles<2, 4, 6>();
      load_tile<7>(right(3), kLine);
      multiply_tiles<3, 4, 7>();
    }
    float* out = p.out + group * kWidestTile * kSide;
    store_tile<0>(out, p.stride * 4);
    store_tile<1>(out + kSide, p.stride * 4);
    store_tile<2>(out + 2 * kSide, p.stride * 4);
    store_tile<3>(out + 3 * kSide, p.stride * 4);
  }
  p.fetcher = fetcher;
}

template <class S>
constexpr bool kPlain = S::kEncoding == Encoding::kBfloat16;

// A last micro-tile that is odd is repeated, against zeros in the queries.
template <class S>
NOINLINE __attribute__((flatten)) void score_tiles(const SpanMatmul p) {
  multiply<S>(p, ceil_div(p.count, kWidestTile), ceil_div(p.microtiles, 2),
              kPlain<S> && p.microtiles % 2 == 0, [&](int group, int step, int tile, int half) {
                return p.leaves[group * kWidestTile + tile] +
                       std::min(2 * step + half, p.microtiles - 1) * S::kBytes;
              });
}

template <class S>
NOINLINE __attribute__((flatten)) void weigh_tiles(const SpanMatmul p) {
  multiply<S>(p, ceil_div(p.microtiles, kWidestTile), p.count / 2,
              kPlain<S> && p.pitch == kTileBytes, [&](int group, int step, int tile, int half) {
                return p.leaves[2 * step + half] +
                       std::min(group * kWidestTile + tile, p.microtiles - 1) * p.pitch;
              });
}

}  // namespace

void amx_score(Format format, const SpanMatmul& matmul) {
  format.visit([&]<class S>(S) {
    if constexpr (S::kSteps < kSide) score_tiles<S>(matmul);
  });
}

void amx_weigh(Format format, const SpanMatmul& matmul) {
  format.visit([&]<class S>(S) {
    if constexpr (S::kSteps < kSide) weigh_tiles<S>(matmul);
  });
}

}  // namespace OCTAVO_ISA

#endif
