// The operations that were not fused into a larger kernel. Each writes whole rows, with their
// padding, because a buffer may have held another sequence's NaN.
#pragma once

#include <span>

#include "activations.h"
#include "heads.h"
#include "pool.h"

namespace OCTAVO_ISA {

enum class Arithmetic { kAdd, kMul, kSigmoidGate, kScale, kSoftcap };

// Some columns of some rows.
struct Piece {
  Rows rows;
  int start, count;
};

// The first three take `y`, which may be one column or one row, and the others `constant`.
void map(Pool& pool, int rows, Arithmetic kind, Rows x, Rows y, float constant, Rows out);
// If `x` is twice as wide as `out`, its first half gates the second.
void activate(Pool& pool, int rows, Activation activation, Rows x, Rows out);
void concat(Pool& pool, int rows, std::span<const Piece> pieces, Rows out);
void mean_square(Pool& pool, int rows, Rows x, float share, Rows out);
void rope(Pool& pool, int rows, Rows x, const Rope& rope, int head_size, Rows out);
void scale_by_position(Pool& pool, std::span<const int> positions, Rows x, float beta, int period,
                       Rows out);

void convert(Pool& pool, int rows, Rows x, Operand out);
void convert(Pool& pool, int rows, Operand x, Rows out);

}  // namespace OCTAVO_ISA
