// Dense matmuls with packed weights.
#pragma once

#include "matrix.h"

namespace OCTAVO_ISA {

enum class Activation { kSilu, kGelu, kGeluTanh, kRelu };

// A bias may be null. It is padded to whole panels; a gated one is two halves, each padded to 16.
void linear(Pool& pool, int rows, Operand x, Matrix w, const float* bias, Rows out, bool add);
void expand(Pool& pool, int rows, Operand x, Matrix w, const float* bias, Activation activation,
            Operand out);

}  // namespace OCTAVO_ISA
