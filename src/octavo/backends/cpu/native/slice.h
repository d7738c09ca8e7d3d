// The inner loops of dense matmuls.
#pragma once

#include "matrix.h"

namespace OCTAVO_ISA {

// A tile's share of the next slice, to fetch meanwhile, as `kStreams` streams.
struct Ahead {
  const char* start;  // in the first stream
  int bytes, pitch;   // of each stream, and between them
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

using Kernel = void (*)(const Slice&);

// For slices of `w.unpacked()` that so many tiles share.
Kernel plain_kernel(const Matrix& w, int rows, int tiles);

// For quantized slices, decoded in registers, with the same results. Null if there are too many
// rows for that to pay.
Kernel packed_kernel(const Matrix& w, int rows);

}  // namespace OCTAVO_ISA
