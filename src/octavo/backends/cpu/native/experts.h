// A mixture of experts. `spec/ops.py` defines its two operations.
#pragma once

#include "matmul.h"

namespace OCTAVO_ISA {

constexpr int kMostExperts = 1024;

struct Router {
  bool sigmoid, normalize;
  float scale;
  int groups, top_groups;
  const float *bias, *expert_scales;  // either may be null
};

// Fills each row with the numbers of its experts, and then their weights.
void route(Pool& pool, int rows, Rows logits, const Router& router, Rows out);

// A matrix for each expert, all of one shape and format.
struct Stack {
  std::vector<Matrix> matrices;
  const float* biases;  // may be null
  size_t pitch;         // from one bias to the next

  Matmul times(int expert, int rows, Operand x) const {
    return {rows, x, matrices[expert], biases ? biases + expert * pitch : nullptr};
  }
};

struct Experts {
  Stack up, down;
  Gate gate;
};

// `results` has room for a row for each of a token's experts.
void mix(Pool& pool, int rows, Operand x, Rows routes, const Experts& experts, Rows results,
         Rows out);

}  // namespace OCTAVO_ISA
