// Dense matmuls with packed weights.
#pragma once

#include "activations.h"
#include "matrix.h"

namespace OCTAVO_ISA {

// A bias may be null. It is padded to whole panels; a gated one is two halves, each padded to 16.
void linear(Pool& pool, int rows, Operand x, Matrix w, const float* bias, Rows out, bool add);
void expand(Pool& pool, int rows, Operand x, Matrix w, const float* bias, Activation activation,
            Operand out);

}  // namespace OCTAVO_ISA
