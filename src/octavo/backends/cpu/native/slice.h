// The inner loops of dense matmuls.
#pragma once

#include "matrix.h"

namespace OCTAVO_ISA {

// A tile's share of the next slice, to fetch meanwhile, as `kStreams` streams.
struct Ahead {
  const char* start;  // in the first stream
  int bytes, pitch;   // of each stream, and between them
};

// Spreads a tile's fetches evenly over so many calls.
class Streams {
 public:
  Streams(Ahead ahead, int calls) : stride_(ceil_div(ahead.bytes * kStreams, calls)) {
    for (int i = 0; i < kStreams; ++i) at_[i] = ahead.start + i * ahead.pitch;
  }

  INLINE void fetch() {
    const char* line = at_[0];
    __builtin_prefetch(line, 0, 2);
    UNROLLED (int i = 1; i < kStreams; ++i) at_[i - 1] = at_[i];
    at_[kStreams - 1] = line + stride_;
  }

 private:
  const char* at_[kStreams];
  ptrdiff_t stride_;
};

// Some of the depth of one panel, for one tile of rows.
struct Slice {
  const Matrix& matrix;
  const char *operand, *weights;
  const float* units;  // of the operand's rows, in fixed point
  int depth;
  Ahead ahead;
  bool resume;
  float* sums;  // [row][kPanel]
};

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

struct Kernel {
  void (*run)(const Slice&);
  bool unpacked;  // it takes a quantized slice only after `unpack`
};

// For a tile of so many rows, out of `all`. Each gives the same results.
Kernel choose_kernel(const Matrix& w, int rows, int all);

}  // namespace OCTAVO_ISA
