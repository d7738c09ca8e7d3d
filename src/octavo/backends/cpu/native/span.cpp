#include "span.h"

namespace OCTAVO_ISA {
namespace {

// A full tile is one of many on its span, so it fetches only a line for each square.
template <int R>
INLINE auto pace(Fetcher& fetcher) {
  return [&](int bytes) {
    if constexpr (R < kRows) fetcher(bytes);
  };
}

template <class S, int R>
NOINLINE void score_tile(const SpanProduct& p) {
  constexpr int C = tile_width(R);
  Fetcher fetcher = p.fetcher;
  for (int leaf = 0; leaf < p.count; leaf += C) {
    Tile<S, R, C> tile;
    tile.clear();
    for (int square = 0; square < p.squares; ++square) {
      if constexpr (R == kRows) fetcher(kLine);
      tile.add(p.operand + square * tile.kOperandBytes, p.leaves + leaf, square * S::kBytes,
               pace<R>(fetcher));
    }
    tile.save(p.out + leaf * kSide, p.stride);
  }
  p.fetcher = fetcher;
}

template <class S, int R>
NOINLINE void weigh_tile(const SpanProduct& p) {
  constexpr int C = tile_width(R);
  Fetcher fetcher = p.fetcher;
  for (int square = 0; square < p.squares; square += C) {
    int offsets[C];
    for (int c = 0; c < C; ++c) offsets[c] = std::min(square + c, p.squares - 1) * S::kBytes;
    Tile<S, R, C> tile;
    tile.clear();
    for (int leaf = 0; leaf < p.count; ++leaf) {
      const char* squares[C];
      for (int c = 0; c < C; ++c) squares[c] = p.leaves[leaf] + offsets[c];
      if constexpr (R == kRows) fetcher(kLine);
      tile.add(p.operand + leaf * tile.kOperandBytes, squares, 0, pace<R>(fetcher));
    }
    tile.save(p.out + square * kSide, p.stride);
  }
  p.fetcher = fetcher;
}

template <class S>
constexpr int kMostRows = std::is_same_v<S, typename S::Plain> ? kRows : kFusedRows;

}  // namespace

void score(Format format, int rows, const SpanProduct& product) {
  format.visit([&]<class S>(S) {
    with_rows<kMostRows<S>>(rows, [&](auto r) { score_tile<S, r()>(product); });
  });
}

void weigh(Format format, int rows, const SpanProduct& product) {
  format.visit([&]<class S>(S) {
    with_rows<kMostRows<S>>(rows, [&](auto r) { weigh_tile<S, r()>(product); });
  });
}

}  // namespace OCTAVO_ISA
