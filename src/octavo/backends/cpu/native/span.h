// The two products of attention, for one tile of queries and one span of the context.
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

// Brings the leaves of the next span from memory, in order, at the pace at which this one is read.
class Fetcher {
 public:
  Fetcher(const char* const* leaves, int count, int leaf_bytes)
      : next_(leaves), last_(leaves + count), leaf_bytes_(leaf_bytes) {}

  INLINE void operator()(int bytes) {
    if (at_ >= end_) {
      if (next_ == last_) return;
      at_ = *next_++, end_ = at_ + leaf_bytes_;
    }
    UNROLLED (int i = 0; i < bytes; i += kLine) __builtin_prefetch(at_ + i, 0, 2);
    at_ += bytes;
  }

  void finish() {
    while (next_ != last_ || at_ < end_) (*this)(kLine);
  }

 private:
  const char *const *next_, *const *last_;
  const char *at_ = nullptr, *end_ = nullptr;
  int leaf_bytes_;
};

struct SpanProduct {
  const char* operand;        // queries, or the weights from the first leaf on
  const char* const* leaves;  // `count` of them
  int count, squares;
  float* out;
  int stride;
  Fetcher& fetcher;
};

// Scores: out[query][token]. May write as many as kWidestTile - 1 leaves too far.
void score(Format format, int rows, const SpanProduct& product);

// Weighted values: out[query][channel], padded to kWidestTile squares.
void weigh(Format format, int rows, const SpanProduct& product);

}  // namespace OCTAVO_ISA
