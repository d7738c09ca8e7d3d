// Dense products with packed weights.
#pragma once

#include "pool.h"
#include "tile.h"

namespace OCTAVO_ISA {

constexpr int kPanel = 2 * kSide;  // outputs that are computed together

// Weights [outputs, inputs] as squares: [output / 16][input / 16]. A strip is the squares of 16
// outputs. In a gated matrix each panel is a strip of gates, then the strip that they gate.
struct Matrix {
  char* data;
  Format format;
  int outputs, inputs;
  bool gated;

  int results() const { return gated ? outputs / 2 : outputs; }
  int panels() const { return ceil_div(results(), gated ? kSide : kPanel); }
  int depth() const { return ceil_div(inputs, kSide); }
  size_t strip_bytes() const { return size_t(depth()) * square_bytes(format.encoding); }
  size_t bytes() const { return panels() * 2 * strip_bytes(); }

  // Stores `count` rows from row `first` on. `rows` is dense, and already in the encoding.
  void fill(Pool& pool, int first, int count, const char* rows) const;
  void add_row(int row, float* to) const;
};

enum class Activation { kSilu, kGelu, kGeluTanh, kRelu };

// A bias is padded to whole strips; a gated one has the gates' strips first. It may be null.
void linear(Pool& pool, int rows, Operand x, Matrix w, const float* bias, Rows out, bool add);
void expand(Pool& pool, int rows, Operand x, Matrix w, const float* bias, Activation activation,
            Operand out);

}  // namespace OCTAVO_ISA
