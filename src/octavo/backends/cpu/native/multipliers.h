// Quantized weights as AMX and the matmuls of bytes take them.
//
// A run's header has a 16-bit multiplier for each of the panel's outputs, then its zero point if
// the matrix has them. A weight is (code - zero) * multiplier * unit, with one unit for the whole
// row, so that sums need no scaling until they are done. Codes are words as [depth][output]: for
// AMX as in codes.h, E4M3 included, and for bytes as in bytes.h.
#pragma once

#include "matrix.h"

namespace OCTAVO_ISA {

// That of a row's largest scale. Being a power of two, it keeps a row with one scale exact.
constexpr int kLargestMultiplier = 1 << 14;

INLINE char* panel_units(const Matrix& w, char* panel) {
  return panel + w.panel_bytes() - kPanel * 4;
}

void fill_with_multipliers(const Matrix& w, Place place, QuantizedRows row);
void add_with_multipliers(const Matrix& w, Place place, float* to);

}  // namespace OCTAVO_ISA
