// The two matmuls of attention, for one tile of queries and one span of the context.
#pragma once

#include "tile.h"

namespace OCTAVO_ISA {

constexpr int kSpan = 256;  // tokens; spans start at multiples of this
constexpr int kSpanLeaves = kSpan / kSide;
constexpr int kWidestTile = 4;

// Up to this many queries decode the cache in registers. More share one decoded copy.
constexpr int kFusedRows = std::min(kRows, 8);

// The keys or the values of a span's leaves. The last is repeated to fill a tile.
using Leaves = std::array<const char*, kSpanLeaves + kWidestTile>;

// Brings the leaves of the next span from memory, at the pace at which this one is read. Each
// quarter of them is a stream, and the streams take turns.
class Fetcher {
 public:
  Fetcher(const char* const* leaves, int count, int leaf_bytes)
      : leaves_(leaves),
        count_(count),
        pitch_(ceil_div(count, kStreams)),
        leaf_bytes_(leaf_bytes) {}

  INLINE void operator()(int bytes) {
    if (first_ == pitch_) return;
    UNROLLED (int i = 0; i < bytes; i += kLine) __builtin_prefetch(leaves_[leaf_] + at_ + i, 0, 2);
    if ((leaf_ += pitch_) < count_) return;
    if ((at_ += bytes) >= leaf_bytes_) at_ = 0, ++first_;
    leaf_ = first_;
  }

  void finish() {
    while (first_ != pitch_) (*this)(kLine);
  }

 private:
  const char* const* leaves_;
  int count_, pitch_, leaf_bytes_;
  int first_ = 0, leaf_ = 0,
      at_ = 0;  // the first stream's leaf, the next to fetch, and where in it
};

// A full tile is one of many on its span, so it fetches only a line for each micro-tile.
template <int R>
INLINE auto pace(Fetcher& fetcher) {
  return [&](int bytes) {
    if constexpr (R < kRows) fetcher(bytes);
  };
}

struct SpanMatmul {
  const char* operand;           // queries, or the weights from the first leaf on
  const char* const* leaves;     // `count` of them
  int count, microtiles, pitch;  // `pitch` is the bytes from one of a leaf's to the next
  float* out;
  int stride;
  Fetcher& fetcher;
};

// Scores: out[query][token]. May write as many as kWidestTile - 1 leaves too far.
void score(Format format, int rows, const SpanMatmul& matmul);

// Weighted values: out[query][channel], padded to kWidestTile micro-tiles.
void weigh(Format format, int rows, const SpanMatmul& matmul);

// The same for paired formats on AMX, whose tiles have the rows. Leaves come in pairs.
void amx_score(Format format, const SpanMatmul& matmul);
void amx_weigh(Format format, const SpanMatmul& matmul);

}  // namespace OCTAVO_ISA
