// Packed weights.
#pragma once

#include "pool.h"
#include "tile.h"

namespace OCTAVO_ISA {

constexpr int kPanel = 2 * kSide;       // outputs that are computed together
constexpr int kSliceBytes = 48 * 1024;  // of a panel, as a matmul's inner loop reads it

// Rows of a quantized matrix: (code - zero) * scale, with a scale and a zero for each run.
struct QuantizedRows {
  const int8_t* codes;  // or E4M3, or E2M1
  const float* scales;
  const int8_t* zeros;  // may be null
};

// Weights [outputs, inputs], panel after panel, so that a matmul reads memory strictly in order,
// which hardware fetches fastest. In a gated matrix a panel is 16 gates, then the 16 outputs that
// they gate. A panel is cut along its depth into slices.
//
// A plain slice is two columns of micro-tiles whose steps alternate. A quantized one is runs of one
// to eight such pairs of micro-tiles, each after a header with its scales; see codes.h. In fixed
// point (see fixed.h), a slice starts with a float for each output, the worth of its integers.
// In bytes (see bytes.h), the whole panel ends with those.
struct Matrix {
  char* data;
  Format format;  // of the stored numbers
  int outputs, inputs;
  bool gated;
  Encoding compute;  // what it is multiplied in, and so the type of its operand
  bool staged;       // its input needs a copy in another form
  int width;         // of a stored row; `inputs` unless there is an order
  int run = 0;       // micro-tiles of depth that share a scale, if it is quantized
  bool zero_points = false;
  const int* order = nullptr;  // for each stored column its input, or -1 for padding
  bool table = false;          // it is only looked up, so its rows lie whole, padded to micro-tiles

  int results() const { return gated ? outputs / 2 : outputs; }
  int panels() const { return ceil_div(results(), gated ? kSide : kPanel); }
  bool fixed() const { return compute == Encoding::kInt16; }
  bool in_bytes() const { return compute == Encoding::kInt8; }
  int depth() const { return round_up(ceil_div(width, kSide), kHasAmx && format.paired ? 2 : 1); }

  // What the inner loop multiplies by, once a quantized slice is unpacked.
  Format unpacked() const {
    return run || fixed() ? Format{compute, compute != Encoding::kFloat32} : format;
  }
  int slice_depth() const {
    const Encoding widest = in_bytes() ? Encoding::kInt16 : unpacked().encoding;
    const int slices = ceil_div(depth(), kSliceBytes / (2 * microtile_bytes(widest)));
    return round_up(ceil_div(depth(), slices), run || fixed() ? 8 : 1);
  }
  bool float_scales() const {
    return compute == Encoding::kFloat32 || (fixed() && format.encoding == Encoding::kE4M3);
  }
  int header_bytes() const { return kPanel * ((float_scales() ? 4 : 2) + 2 * zero_points); }
  int units_bytes() const { return fixed() ? kPanel * 4 : 0; }
  size_t slice_bytes(int microtiles) const {
    return units_bytes() + size_t(microtiles) * 2 * microtile_bytes(format.encoding) +
           (run ? size_t(microtiles / run) * header_bytes() : 0);
  }
  size_t panel_bytes() const {
    if (in_bytes()) return slice_bytes(depth()) + kPanel * 4;
    return slice_bytes(depth()) + size_t(ceil_div(depth(), slice_depth()) - 1) * units_bytes();
  }
  char* table_row(int row) const {
    return data + size_t(row) * depth() * kSide * value_bits(format.encoding) / 8;
  }
  size_t bytes() const { return panels() * panel_bytes(); }

  // These store `count` rows from row `first` on. Plain ones are dense, and of the model's dtype.
  void fill(Pool& pool, int first, int count, const char* rows) const;
  void fill(Pool& pool, int first, int count, QuantizedRows rows) const;

  void add_row(int row, float* to) const;
};

// Where a row is stored.
struct Place {
  char* panel;
  int column;

  Place(const Matrix& w, int row) {
    const int result = row % w.results();
    const int output =
        w.gated ? result / kSide * kPanel + row / w.results() * kSide + result % kSide : row;
    panel = w.data + output / kPanel * w.panel_bytes(), column = output % kPanel;
  }
};

}  // namespace OCTAVO_ISA
