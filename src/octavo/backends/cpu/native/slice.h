// The inner loops of dense products.
#pragma once

#include "matrix.h"

namespace OCTAVO_ISA {

constexpr int kLookAhead = 4096;  // bytes

// Some of the depth of one panel, for one tile of rows.
struct Slice {
  const Matrix& matrix;
  const char *operand, *weights;
  const float* units;  // of the operand's rows, in fixed point
  int depth;
  const char* ahead;  // weights to fetch meanwhile: the tile's share, among `all_rows`
  int all_rows;
  bool resume;
  float* sums;  // [row][kPanel]
};

using Kernel = void (*)(const Slice&);

// For slices of `w.unpacked()`.
Kernel plain_kernel(const Matrix& w, int rows);

// For quantized slices, decoded in registers, with the same results. Null if there are too many
// rows for that to pay.
Kernel packed_kernel(const Matrix& w, int rows);

}  // namespace OCTAVO_ISA
