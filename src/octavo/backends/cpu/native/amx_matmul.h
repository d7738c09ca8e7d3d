// Dense matmuls on AMX, 32 rows by one panel at a time.
//
// The vector units would idle meanwhile, so each step of the depth also fetches some of the next
// slice, and finishes some of the last sums.
#pragma once

#ifdef __AMX_BF16__

#include "amx.h"
#include "matmul.h"
#include "slice.h"

namespace OCTAVO_ISA {

constexpr int kStepBytes = 2 * kTileBytes;  // of a panel in bfloat16, for 32 of depth

inline int env(const char* n, int d) { auto* v = getenv(n); return v ? atoi(v) : d; }
inline int T1 = env("T1", 16), T2 = env("T2", 16), T3 = env("T3", 1100);

// A task's slices, in the order in which they are multiplied.
class Slices {
 public:
  struct Slice {
    int panel, from, to;  // in steps; empty after the last
  };

  Slices(const Matrix& w, MatmulTask task)
      : left_(task[2]), panels_(task[3] - task[2]), steps_(ceil_div(w.depth(), 2)) {
    const int rows = task[1] - task[0];
    count_ = ceil_div(steps_, rows <= 2 * kRows ? T1 : T2);
    size_ = ceil_div(steps_, count_);
    // Rows that fit the level 2 cache whole go through one panel after another.
    across_ = size_t(rows) * steps_ * kLine > size_t(T3) << 10;
  }

  int count() const { return count_ * panels_; }
  bool across() const { return across_; }

  Slice operator[](int i) const {
    if (i >= count()) return {left_, 0, 0};
    const int panel = across_ ? i % panels_ : i / count_, index = across_ ? i / panels_ : i % count_;
    return {left_ + panel, index * size_, std::min(steps_, (index + 1) * size_)};
  }

 private:
  int left_, panels_, steps_, count_, size_;
  bool across_;
};

template <class Fetch, class Finish>
NOINLINE __attribute__((flatten)) void amx_matmul(const Matmul& matmul, MatmulTask task,
                                                  Fetch fetch, Finish finish) {
  const Matrix& w = matmul.w;
  const int top = task[0], bottom = task[1], steps = ceil_div(w.depth(), 2);
  const int blocks = ceil_div(bottom - top, 2 * kRows);
  const size_t panel_bytes = w.panel_bytes();
  const Slices slices(w, task);
  thread_local Scratch sums_memory;
  const size_t panel_sums = size_t(blocks) * 2 * kRows * kPanel;
  float* all_sums = sums_memory.get<float>(panel_sums * (slices.across() ? task[3] - task[2] : 1));
  auto stored = [&](int panel) { return w.data + panel * panel_bytes; };

  struct {
    int row = 0, stop = 0, panel;
    const float* sums;
  } pending;
  auto finish_until = [&](int stop) {
    for (; pending.row < stop; ++pending.row, pending.sums += kPanel)
      finish(pending.row, pending.panel, pending.sums);
  };

  Tiles tiles;
  tiles.shape(std::min(bottom - top, kRows));
  for (int i = 0; i < slices.count(); ++i) {
    const auto [panel, from, to] = slices[i];
    const Slices::Slice ahead = slices[i + 1];
    const int turns = blocks * (to - from);
    const int share = int((ahead.to - ahead.from) * kStepBytes / kStreams);
    const int fetches = std::max(ceil_div(share * kStreams, turns * kLine), 1);
    Streams streams({stored(ahead.panel) + size_t(ahead.from) * kStepBytes, share, share}, turns * fetches);
    float* sums = all_sums + slices.across() * (panel - task[2]) * panel_sums;
    // A single block's sums stay in their tiles from slice to slice.
    const bool kept = blocks == 1 && !slices.across();
    const int finishes = ceil_div(2 * kRows, to - from);

    for (int row = top; row < bottom; row += 2 * kRows, sums += 2 * kRows * kPanel) {
      const int stop = std::min(bottom, row + 2 * kRows);
      const bool both = stop - row > kRows;
      float* lower = sums + kRows * kPanel;
      if (from == 0) {
        clear_sums();
      } else if (!kept) {
        load_tile<0>(sums, kPanel * 4);
        load_tile<1>(sums + kSide, kPanel * 4);
        load_tile<2>(lower, kPanel * 4);
        load_tile<3>(lower + kSide, kPanel * 4);
      }
      const char* a = matmul.x.at(row, from * 2 * kSide);
      const char* b = stored(panel) + size_t(from) * kStepBytes;
      int fetched = to == steps ? row : stop;
      for (int step = from; step < to; ++step, a += kTileBytes, b += kStepBytes) {
        load_tile<4, true>(a, kLine);
        load_tile<6>(b, 2 * kLine);
        multiply_tiles<0, 4, 6>();
        load_tile<7>(b + kLine, 2 * kLine);
        multiply_tiles<1, 4, 7>();
        if (both) {
          load_tile<5, true>(a + size_t(steps) * kTileBytes, kLine);
          multiply_tiles<2, 5, 6>();
          multiply_tiles<3, 5, 7>();
        }
        for (int n = 0; n < fetches; ++n) streams.fetch();
        finish_until(std::min(pending.stop, pending.row + finishes));
        for (int n = 0; n < finishes && fetched < stop; ++n) fetch(fetched++, panel);
      }
      if (kept && to < steps) continue;
      store_tile<0>(sums, kPanel * 4);
      store_tile<1>(sums + kSide, kPanel * 4);
      if (both) {
        store_tile<2>(lower, kPanel * 4);
        store_tile<3>(lower + kSide, kPanel * 4);
      }
      if (to == steps) pending = {row, stop, panel, sums};
    }
  }
  finish_until(pending.stop);
}

}  // namespace OCTAVO_ISA

#endif
