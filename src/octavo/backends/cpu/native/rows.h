// Operations that work on each row alone.
#pragma once

#include <span>

#include "batch.h"
#include "matmul.h"

namespace OCTAVO_ISA {

// Looks up each row's id. The table holds those from `first` on; others give zeros.
void embed(Pool& pool, std::span<const int> ids, const Matrix& table, int first, Rows out,
           const Lora* lora = nullptr);

// Layer norm with a bias, RMS norm without. Weight and bias are padded with zeros, like the rows.
struct Norm {
  const float *weight, *bias;
  int size;  // of a row, or of each of its heads
  float epsilon;
  Rows mean_squares;  // if ranks share the row; else its data is null
};

// `copy` gets the result too, unless its data is null.
void norm(Pool& pool, int rows, Rows x, const Norm& norm, Operand out, Rows copy);
void norm(Pool& pool, int rows, Rows x, const Norm& norm, Rows out);

// Fills each row with the cosines of its position's angles, then the sines.
void angles(Pool& pool, const Batch& step, std::span<const float> frequencies, float scale,
            Rows out);

void select(Pool& pool, std::span<const int> rows, Rows x, Rows out);
void select(Pool& pool, std::span<const int> rows, Operand x, Operand out);

}  // namespace OCTAVO_ISA
