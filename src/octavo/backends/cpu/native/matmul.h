// Dense products with packed weights.
#pragma once

#include "pool.h"
#include "tile.h"

namespace OCTAVO_ISA {

constexpr int kPanel = 2 * kSide;  // outputs that are computed together

// Weights [outputs, inputs], panel after panel. A panel is two columns of squares whose steps
// alternate, so that a product reads memory strictly in order, which hardware fetches fastest.
// In a gated matrix a panel is 16 gates, then the 16 outputs that they gate.
struct Matrix {
  char* data;
  Format format;
  int outputs, inputs;
  bool gated;

  int results() const { return gated ? outputs / 2 : outputs; }
  int panels() const { return ceil_div(results(), gated ? kSide : kPanel); }
  int depth() const { return ceil_div(inputs, kSide); }
  size_t panel_bytes() const { return size_t(depth()) * 2 * square_bytes(format.encoding); }
  size_t bytes() const { return panels() * panel_bytes(); }

  // Stores `count` rows from row `first` on. `rows` is dense, and already in the encoding.
  void fill(Pool& pool, int first, int count, const char* rows) const;
  void add_row(int row, float* to) const;
};

enum class Activation { kSilu, kGelu, kGeluTanh, kRelu };

// A bias may be null. It is padded to whole panels; a gated one is two halves, each padded to 16.
void linear(Pool& pool, int rows, Operand x, Matrix w, const float* bias, Rows out, bool add);
void expand(Pool& pool, int rows, Operand x, Matrix w, const float* bias, Activation activation,
            Operand out);

}  // namespace OCTAVO_ISA
