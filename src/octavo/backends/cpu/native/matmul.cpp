#include "matmul.h"

#include <cmath>

#include "codes.h"
#include "slice.h"

namespace OCTAVO_ISA {
namespace {

// For each row of each panel, calls fetch(row, panel), then makes the sums, then calls
// finish(row, panel, sums).
template <class Fetch, class Finish>
void blocked_matmul(const Matmul& matmul, MatmulTask task, const Fetch& fetch,
                    const Finish& finish) {
  const Operand& x = matmul.x;
  const Matrix& w = matmul.w;
  const int rows = matmul.rows, top = task[0], bottom = task[1], left = task[2], right = task[3];
  const int depth = w.depth(), slice_depth = w.slice_depth();
  const size_t panel_bytes = w.panel_bytes(), slice_bytes = w.slice_bytes(slice_depth);
  const int block = block_rows(rows), tiles = std::min(rows, block) / kRows;
  const Kernel packed = packed_kernel(w, rows), whole = plain_kernel(w, kRows, tiles);
  const Kernel last = packed ? packed : plain_kernel(w, (rows - 1) % kRows + 1, tiles);
  auto weights = [&](int panel, int index) {
    return w.data + panel * panel_bytes + index * slice_bytes;
  };

  // The whole of a slice, to be fetched.
  auto all_of = [&](int panel, int index) {
    const int microtiles = std::min(slice_depth, depth - index * slice_depth);
    const int bytes = int(w.slice_bytes(microtiles)) / kStreams;
    return Ahead{weights(panel, index), bytes, bytes};
  };

  // One slice of one panel. `next` is the slice after it.
  auto run_slice = [&](int panel, int index, Ahead next, float* sums) {
    const int from = index * slice_depth, to = std::min(depth, from + slice_depth);
    const char* here = weights(panel, index);
    Slice slice{w, nullptr, here, nullptr, to - from, next, from > 0, sums};
    if (w.run && !packed) {
      thread_local Scratch scratch;
      char* plain = scratch.get<char>(kSliceBytes + w.units_bytes());
      unpack(w, here, to - from, plain);
      slice.weights = plain;
    }
    for (int row = top; row < bottom; row += kRows, slice.ahead.start += slice.ahead.bytes) {
      const int count = std::min(kRows, bottom - row), done = to == depth ? count : 0;
      slice.ahead.bytes = ceil_div(next.bytes * count, bottom - top);
      for (int r = 0; r < done; ++r) fetch(row + r, panel);
      slice.operand = x.at(row, from * kSide);
      if (w.fixed) slice.units = x.units(index) + row;
      if (slice_depth < depth) slice.sums = sums + (row - top) * kPanel;
      (row + kRows < rows ? whole : last)(slice);
      for (int r = 0; r < done; ++r) finish(row + r, panel, slice.sums + r * kPanel);
    }
  };

  const int slices = ceil_div(depth, slice_depth);
  thread_local Scratch scratch;
  float* sums = scratch.get<float>(kTaskRows * kTaskPanels * kPanel);
  // Many rows take a slice across all panels. Few fit the cache whole, and read in order.
  const int band = rows <= kRows ? 1 : right - left;
  for (int first = left; first < right; first += band) {
    for (int index = 0; index < slices; ++index) {
      for (int panel = first; panel < first + band; ++panel) {
        const Ahead next = panel + 1 < first + band ? all_of(panel + 1, index)
                           : index + 1 < slices     ? all_of(first, index + 1)
                           : panel + 1 < right      ? all_of(panel + 1, 0)
                                                    : Ahead{x.data, 0, 0};
        run_slice(panel, index, next, sums + (panel - first) * block * kPanel);
      }
    }
  }
}

INLINE Vec at_most(Vec x, float limit) { return x > limit ? splat(limit) : x; }

INLINE Vec biased(const float* sums, const float* bias, int column) {
  return bias ? load(sums) + load(bias + column) : load(sums);
}

}  // namespace

void linear(const Matmul& matmul, MatmulTask task, Rows out, bool add) {
  const float* bias = matmul.bias;
  auto fetch = [=](int row, int panel) {
    prefetch(out.row(row) + panel * kPanel, kPanel * sizeof(float));
  };
  blocked_matmul(matmul, task, fetch, [=](int row, int panel, const float* sums) {
    float* to = out.row(row) + panel * kPanel;
    UNROLLED (int i = 0; i < kPanel; i += kLanes) {
      Vec y = biased(sums + i, bias, panel * kPanel + i);
      store(to + i, add ? load(to + i) + y : y);
    }
  });
}

void expand(const Matmul& matmul, MatmulTask task, Gate gate, Operand out) {
  const float *bias = matmul.bias, limit = gate.limit;
  const bool gated = matmul.w.gated;
  const int step = gated ? kSide : kPanel, padded = round_up(out.width, kSide);
  auto fetch = [=](int row, int panel) { prefetch(out.at(row, panel * step), kLine); };
  blocked_matmul(matmul, task, fetch, [=](int row, int panel, const float* sums) {
    for (int i = 0, column = panel * step; i < step && column < padded;
         i += kLanes, column += kLanes) {
      Vec y = biased(sums + i, bias, column);
      y = activate(gate.activation, limit ? at_most(y, limit) : y);
      if (gated) {
        const Vec up = biased(sums + kSide + i, bias, padded + column);
        y *= limit ? 1 - at_most(-at_most(up, limit), limit) : up;
      }
      out.put(out.at(row, column), y);
    }
  });
}

}  // namespace OCTAVO_ISA
