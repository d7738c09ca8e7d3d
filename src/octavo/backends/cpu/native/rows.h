// Operations that work on each row alone.
#pragma once

#include <span>

#include "batch.h"
#include "matmul.h"

namespace OCTAVO_ISA {

// The table holds the tokens from `first` on; others give zeros.
void embed(Pool& pool, const Batch& step, const Matrix& tokens, int first, const Matrix* positions,
           Rows out);

// Layer norm with a bias, RMS norm without. Weight and bias are padded with zeros, like the rows.
void norm(Pool& pool, int rows, Rows x, const float* weight, const float* bias, float epsilon,
          Operand out);

// Fills each row with the cosines of its position's angles, then the sines.
void angles(Pool& pool, const Batch& step, std::span<const float> frequencies, float scale,
            Rows out);

void select(std::span<const int> rows, Rows x, Rows out);
void select(std::span<const int> rows, Operand x, Operand out);

}  // namespace OCTAVO_ISA
