// Products in 16-bit fixed point: for quantized weights, and for bfloat16 ones on processors that
// multiply integers twice as fast as floats.
//
// Each slice of a row, of weights and of activations, is scaled until its Euclidean length is just
// under 2^15.5. By the Cauchy-Schwarz inequality no dot product then overflows 32 bits, and sums
// that wrap on the way come back. The rounding error is about a sixth of bfloat16's.
#pragma once

#include <cmath>

#include "matrix.h"

namespace OCTAVO_ISA {

// What 1 is worth when these values become integers: 0 if all are zero, NaN if one is not finite.
// `count` is a multiple of 16.
INLINE float fixed_unit(const float* x, int count) {
  constexpr float kLongest = 46000, kLargest = 32700;  // with room for rounding
  Vec most[2] = {}, squares[2] = {};
  for (int i = 0; i < count; i += kSide)
    for (int p = 0; p < kParts; ++p) most[p % 2] = max(most[p % 2], abs(load(x + i + p * kLanes)));
  const float largest = max_of(max(most[0], most[1]));
  const float inverse = largest > 1e-30f ? 1 / largest : 0;
  for (int i = 0; i < count; i += kSide) {
    for (int p = 0; p < kParts; ++p) {
      const Vec each = load(x + i + p * kLanes) * inverse;
      squares[p % 2] = fma(each, each, squares[p % 2]);
    }
  }
  const float length = std::sqrt(sum_of(squares[0] + squares[1]));
  return length == 0 ? 0 : largest * std::max(length / kLongest, 1 / kLargest);
}

// Copies activations into the form that `w` multiplies: in its order, and in fixed point if it is.
void stage(Pool& pool, int rows, Operand x, const Matrix& w, Operand out);

}  // namespace OCTAVO_ISA
