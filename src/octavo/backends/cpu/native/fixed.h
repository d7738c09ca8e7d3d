// Matmuls in 16-bit fixed point: for quantized weights, and for bfloat16 ones on processors that
// multiply integers twice as fast as floats.
//
// Each slice of a row, of weights and of activations, is scaled until its Euclidean length is just
// under 2^15.5. By the Cauchy-Schwarz inequality no dot product then overflows 32 bits, and sums
// that wrap on the way come back. The rounding error is about a sixth of bfloat16's.
#pragma once

#include <cmath>

#include "matrix.h"

namespace OCTAVO_ISA {

// What 1 is worth when some values become integers: 0 if all are zero, and not finite if one is
// not. read(microtile, offset) gives a vector of them.
template <class Read>
INLINE float fixed_unit(int microtiles, Read read) {
  constexpr float kLongest = 46000, kLargest = 32700;  // with room for rounding
  Vec most[kParts] = {}, sums[kParts] = {};
  for (int microtile = 0; microtile < microtiles; ++microtile) {
    UNROLLED (int p = 0; p < kParts; ++p) {
      const Vec x = read(microtile, p * kLanes);
      most[p] = max(most[p], abs(x)), sums[p] = fma(x, x, sums[p]);
    }
  }
  for (int p = 1; p < kParts; ++p) most[0] = max(most[0], most[p]), sums[0] += sums[p];
  const float largest = max_of(most[0]);
  float length = std::sqrt(sum_of(sums[0]));
  // Where squares leave the range of floats, a bound stands in.
  if (length == length && (largest < 1e-15f || largest > 1e15f))
    length = largest * std::sqrt(float(microtiles * kSide));
  return length < 1e-30f ? 0 : std::max(length / kLongest, largest / kLargest);
}

INLINE float fixed_unit(const float* x, int count) {
  return fixed_unit(count / kSide,
                    [x](int microtile, int at) { return load(x + microtile * kSide + at); });
}

}  // namespace OCTAVO_ISA
