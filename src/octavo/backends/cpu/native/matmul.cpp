#include "matmul.h"

#include <cmath>

#include "amx.h"
#include "amx_matmul.h"
#include "bytes.h"
#include "codes.h"

namespace OCTAVO_ISA {
namespace {

thread_local Scratch slice_memory, sums_memory;

// Points a slice at a tile of rows, from that micro-tile of the depth on.
void take_rows(Slice& slice, const Operand& x, int row, int from, int index) {
  const Matrix& w = slice.matrix;
  slice.operand = w.in_bytes() ? ByteGroup::of(x, row, from / 2)->data() : x.at(row, from * kSide);
  if (w.fixed()) slice.units = x.units(index) + row;
}

// Each stream has a run of the task's panels, so it goes on from one pass into the next.
template <class Fetch, class Finish>
void run_gemv(const Matmul& matmul, MatmulTask task, GemvKernel kernel, const Fetch& fetch,
              const Finish& finish) {
  const Matrix& w = matmul.w;
  const int rows = matmul.rows, left = task[2], right = task[3];
  const int depth = w.depth(), slice_depth = w.slice_depth();
  const int passes = std::max((right - left + kGemvPanels / 2) / kGemvPanels, 1);
  const ptrdiff_t panel_bytes = w.panel_bytes(), slice_bytes = w.slice_bytes(slice_depth);
  float* sums = task_sums(kMostGemvPanels * kRows * kPanel);
  for (int first = left; first < left + passes; ++first) {
    const int panels = ceil_div(right - first, passes);
    auto each_result = [&](auto f) {
      for (int i = 0; i < panels; ++i)
        for (int row = 0; row < rows; ++row) f(row, first + i * passes, i * rows + row);
    };
    for (int from = 0, index = 0; from < depth; from += slice_depth, ++index) {
      const int count = std::min(slice_depth, depth - from);
      if (from + count == depth) each_result([&](int row, int panel, int) { fetch(row, panel); });
      const char* weights = w.data + first * panel_bytes + index * slice_bytes;
      Slice slice{w, nullptr, weights, nullptr, count, {}, from > 0, sums};
      take_rows(slice, matmul.x, 0, from, index);
      kernel({slice, panels, passes * panel_bytes});
    }
    each_result([&](int row, int panel, int at) { finish(row, panel, sums + at * kPanel); });
  }
}

template <class Fetch, class Finish>
void vector_matmul(const Matmul& matmul, MatmulTask task, const Fetch& fetch,
                   const Finish& finish) {
  const Operand& x = matmul.x;
  const Matrix& w = matmul.w;
  const int rows = matmul.rows, top = task[0], bottom = task[1], left = task[2], right = task[3];
  const int depth = w.depth(), slice_depth = w.slice_depth();
  const size_t panel_bytes = w.panel_bytes(), slice_bytes = w.slice_bytes(slice_depth);
  const int block = block_rows(rows);
  const Kernel last = choose_kernel(w, (bottom - 1) % kRows + 1, rows);
  const Kernel whole = bottom - top > kRows ? choose_kernel(w, kRows, rows) : last;
  Tiles tiles;
  if (w.in_bytes() && whole.unpacked) tiles.shape(kRows, kByteGroup);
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
    char* plain = whole.unpacked ? slice_memory.get<char>(kSliceBytes + w.units_bytes()) : nullptr;
    if (plain) unpack(w, here, to - from, plain);
    for (int row = top; row < bottom; row += kRows, slice.ahead.start += slice.ahead.bytes) {
      const int count = std::min(kRows, bottom - row), done = to == depth ? count : 0;
      slice.ahead.bytes = ceil_div(next.bytes * count, bottom - top);
      for (int r = 0; r < done; ++r) fetch(row + r, panel);
      take_rows(slice, x, row, from, index);
      if (slice_depth < depth) slice.sums = sums + (row - top) * kPanel;
      const Kernel kernel = row + kRows < bottom ? whole : last;
      slice.weights = kernel.unpacked ? plain : here;
      kernel.run(slice);
      for (int r = 0; r < done; ++r) finish(row + r, panel, slice.sums + r * kPanel);
    }
  };

  const int slices = ceil_div(depth, slice_depth);
  float* sums = task_sums(kTaskRows * kTaskPanels * kPanel);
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

// For each row of each panel, calls fetch(row, panel), then makes the sums, then calls
// finish(row, panel, sums), where sums(i) gives a vector of them.
template <class Fetch, class Finish>
INLINE void blocked_matmul(const Matmul& matmul, MatmulTask task, Fetch fetch, Finish finish) {
  const Matrix& w = matmul.w;
#ifdef __AMX_BF16__
  if (w.compute == Encoding::kBfloat16)
    return amx_matmul(matmul, task, fetch, [=](int row, int panel, const float* sums) {
      finish(row, panel, [=](int i) { return load(sums + i); });
    });
#endif
  const Lora* lora = matmul.lora;
  const size_t pitch = w.panel_bytes();
  const char* units = w.in_bytes() ? panel_units(w, w.data) : nullptr;
  const GemvKernel gemv = choose_gemv(w, matmul.rows);
  auto fetch_all = [=, top = task[0], bottom = task[1]](int row, int panel) {
    // An adapter fetches for the next panel, which in a gemv is not the next to run.
    if (lora && row == top && (panel == task[2] || gemv)) lora->fetch(top, bottom, panel);
    if (units && row == top) prefetch(units + panel * pitch, kPanel * 4);
    fetch(row, panel);
  };
  alignas(kLine) float extras[kRows * kPanel];
  unsigned adapted_rows = 0;  // of the tile that is being finished
  auto finish_all = [&](int row, int panel, const float* sums) {
    if (lora && row % kRows == 0) adapted_rows = lora->expand(row, panel, extras);
    const bool adapted = adapted_rows >> row % kRows & 1;
    const float* extra = extras + row % kRows * kPanel;
    finish(row, panel, [&](int i) {
      const Vec y = units ? load(sums + i) * load(units + panel * pitch + i * 4) : load(sums + i);
      return adapted ? y + load(extra + i) : y;
    });
  };
  gemv ? run_gemv(matmul, task, gemv, fetch_all, finish_all)
       : vector_matmul(matmul, task, fetch_all, finish_all);
}

INLINE Vec at_most(Vec x, float limit) { return x > limit ? splat(limit) : x; }

INLINE Vec biased(Vec sums, const float* bias, int column) {
  return bias ? sums + load(bias + column) : sums;
}

}  // namespace

float* task_sums(size_t count) { return sums_memory.get<float>(count); }

void linear(const Matmul& matmul, MatmulTask task, Rows out, bool add) {
  const float* bias = matmul.bias;
  auto fetch = [=](int row, int panel) {
    prefetch(out.row(row) + panel * kPanel, kPanel * sizeof(float));
  };
  blocked_matmul(matmul, task, fetch, [=](int row, int panel, auto sums) {
    float* to = out.row(row) + panel * kPanel;
    UNROLLED (int i = 0; i < kPanel; i += kLanes) {
      Vec y = biased(sums(i), bias, panel * kPanel + i);
      store(to + i, add ? load(to + i) + y : y);
    }
  });
}

void expand(const Matmul& matmul, MatmulTask task, Gate gate, Operand out) {
  const float *bias = matmul.bias, limit = gate.limit;
  const bool gated = matmul.w.gated;
  const int step = gated ? kSide : kPanel, padded = round_up(out.width, kSide);
  auto fetch = [=](int row, int panel) {
    for (int i = 0; i < step; i += kSide << out.on_amx())
      prefetch(out.at(row, panel * step + i), kLine);
  };
  blocked_matmul(matmul, task, fetch, [=](int row, int panel, auto sums) {
    for (int leaf = 0; leaf < step && panel * step + leaf < padded; leaf += kSide) {
      char* to = out.at(row, panel * step + leaf);
      UNROLLED (int i = 0; i < kSide; i += kLanes) {
        const int column = panel * step + leaf + i;
        Vec y = biased(sums(leaf + i), bias, column);
        y = activate(gate.activation, limit ? at_most(y, limit) : y);
        if (gated) {
          const Vec up = biased(sums(kSide + i), bias, padded + column);
          y *= limit ? 1 - at_most(-at_most(up, limit), limit) : up;
        }
        out.put(to + i * 4, y);  // where it is paired, a leaf is one vector
      }
    }
    if (panel == 0) out.clear_padding(row);
  });
}

}  // namespace OCTAVO_ISA
