// What only latent attention needs.
#pragma once

#include "matmul.h"

namespace OCTAVO_ISA {

// Multiplies each head of `x` by a matrix of its own.
void multiply_heads(Pool& pool, int rows, Rows x, std::span<const Matrix> matrices, Rows out);

// Turns plain micro-tiles of values, whose columns are channels, into those of keys, whose columns
// are tokens.
void transpose(bool paired, const char* from, int pitch, int microtiles, char* to);

}  // namespace OCTAVO_ISA
