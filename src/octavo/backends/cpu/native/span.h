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

struct SpanProduct {
  const char* operand;        // queries, or the weights from the first leaf on
  const char* const* leaves;  // `count` of them
  const char* const* ahead;   // as many to fetch meanwhile, or null
  int count, squares;
  float* out;
  int stride;
};

// Scores: out[query][token]. May write as many as kWidestTile - 1 leaves too far.
void score(Format format, int rows, const SpanProduct& product);

// Weighted values: out[query][channel], padded to kWidestTile squares.
void weigh(Format format, int rows, const SpanProduct& product);

// Decodes a leaf's keys or values into `format.plain()`.
void decode(Format format, const char* from, int squares, char* to);

}  // namespace OCTAVO_ISA
