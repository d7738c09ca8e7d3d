#include "span.h"

namespace OCTAVO_ISA {
namespace {

template <class S, int R>
NOINLINE void score_tile(const SpanMatmul& p) {
  constexpr int C = tile_width(R);
  Fetcher fetcher = p.fetcher;
  for (int leaf = 0; leaf < p.count; leaf += C) {
    Tile<S, R, C> tile;
    tile.clear();
    for (int microtile = 0; microtile < p.microtiles; ++microtile) {
      if constexpr (R == kRows) fetcher(kLine);
      tile.add(p.operand + microtile * tile.kOperandBytes, p.leaves + leaf, microtile * S::kBytes,
               pace<R>(fetcher));
    }
    tile.save(p.out + leaf * kSide, p.stride);
  }
  p.fetcher = fetcher;
}

template <class S, int R>
NOINLINE void weigh_tile(const SpanMatmul& p) {
  constexpr int C = tile_width(R);
  Fetcher fetcher = p.fetcher;
  for (int microtile = 0; microtile < p.microtiles; microtile += C) {
    int offsets[C];
    for (int c = 0; c < C; ++c) offsets[c] = std::min(microtile + c, p.microtiles - 1) * S::kBytes;
    Tile<S, R, C> tile;
    tile.clear();
    for (int leaf = 0; leaf < p.count; ++leaf) {
      const char* microtiles[C];
      for (int c = 0; c < C; ++c) microtiles[c] = p.leaves[leaf] + offsets[c];
      if constexpr (R == kRows) fetcher(kLine);
      tile.add(p.operand + leaf * tile.kOperandBytes, microtiles, 0, pace<R>(fetcher));
    }
    tile.save(p.out + microtile * kSide, p.stride);
  }
  p.fetcher = fetcher;
}

template <class S>
constexpr int kMostRows = std::is_same_v<S, typename S::Plain> ? kRows : kFusedRows;

}  // namespace

void score(Format format, int rows, const SpanMatmul& matmul) {
  if constexpr (kHasAmx) {
    if (format.paired) return amx_score(format, matmul);
  }
  format.visit<Encoding::kInt8, !kHasAmx>([&]<class S>(S) {
    with_rows<kMostRows<S>>(rows, [&](auto r) { score_tile<S, r()>(matmul); });
  });
}

void weigh(Format format, int rows, const SpanMatmul& matmul) {
  if constexpr (kHasAmx) {
    if (format.paired) return amx_weigh(format, matmul);
  }
  format.visit<Encoding::kInt8, !kHasAmx>([&]<class S>(S) {
    with_rows<kMostRows<S>>(rows, [&](auto r) { weigh_tile<S, r()>(matmul); });
  });
}

}  // namespace OCTAVO_ISA
