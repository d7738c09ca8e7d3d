// Dense bfloat16 matmuls on AMX, 32 rows by one panel at a time.
//
// The vector units would idle meanwhile, so each step of 32 along the depth also fetches some of
// what comes next, and finishes some of the last sums.
#pragma once

#ifdef __AMX_BF16__

#include "amx.h"
#include "matmul.h"
#include "slice.h"

namespace OCTAVO_ISA {

constexpr int kBlockRows = 2 * kRows, kBlockSums = kBlockRows * kPanel;
constexpr int kStepBytes = 2 * kTileBytes;  // of a panel
constexpr int kSliceSteps = 16;             // so that a slice stays in the level 1 cache
constexpr size_t kResidentBytes = 1 << 20;  // of rows: half of the level 2 cache

// A task's slices, in the order in which they are multiplied.
class Schedule {
 public:
  struct Piece {
    int panel, from, to;  // in steps; empty after the last
  };

  // Rows that fit the level 2 cache whole go through one panel after another. Else each slice of
  // them goes across all the panels.
  const bool across;

  Schedule(int rows, int panels, int steps)
      : across(size_t(rows) * steps * kLine > kResidentBytes),
        panels_(panels),
        steps_(steps),
        slices_(ceil_div(steps, kSliceSteps)),
        size_(ceil_div(steps, slices_)) {}

  int count() const { return slices_ * panels_; }

  Piece operator[](int i) const {
    if (i >= count()) return {};
    const int slice = across ? i / panels_ : i % slices_;
    return {across ? i % panels_ : i / slices_, slice * size_,
            std::min(steps_, (slice + 1) * size_)};
  }

 private:
  int panels_, steps_, slices_, size_;
};

INLINE void load_sums(const float* sums) {
  load_tile<0>(sums, kPanel * 4), load_tile<1>(sums + kSide, kPanel * 4);
  sums += kRows * kPanel;
  load_tile<2>(sums, kPanel * 4), load_tile<3>(sums + kSide, kPanel * 4);
}

INLINE void store_sums(float* sums, bool both) {
  store_tile<0>(sums, kPanel * 4), store_tile<1>(sums + kSide, kPanel * 4);
  sums += kRows * kPanel;
  if (both) store_tile<2>(sums, kPanel * 4), store_tile<3>(sums + kSide, kPanel * 4);
}

// `lower` is the second tile of rows, or null.
INLINE void multiply_step(const char* upper, const char* lower, const char* weights) {
  load_tile<4, true>(upper, kLine);
  load_tile<6>(weights, 2 * kLine), multiply_tiles<0, 4, 6>();
  load_tile<7>(weights + kLine, 2 * kLine), multiply_tiles<1, 4, 7>();
  if (lower) load_tile<5, true>(lower, kLine), multiply_tiles<2, 5, 6>(), multiply_tiles<3, 5, 7>();
}

template <class Fetch, class Finish>
NOINLINE __attribute__((flatten)) void amx_matmul(const Matmul& matmul, MatmulTask task,
                                                  Fetch fetch, Finish finish) {
  const int top = task[0], bottom = task[1], left = task[2], panels = task[3] - left;
  const int steps = matmul.w.depth() / 2, blocks = ceil_div(bottom - top, kBlockRows);
  const Lora* lora = matmul.lora;
  const Schedule schedule(bottom - top, panels, steps);
  // A lone block's sums are kept in their tiles from slice to slice.
  const bool across = schedule.across, kept = blocks == 1 && !across;
  float* all_sums = task_sums(size_t(blocks) * kBlockSums * (across ? panels : 1));
  auto weights = [&, pitch = matmul.w.panel_bytes()](Schedule::Piece piece) {
    return matmul.w.data + (left + piece.panel) * pitch + size_t(piece.from) * kStepBytes;
  };
  // Any slice's steps finish a whole block, so its sums are free again when the next are stored.
  struct {
    int row, stop, panel;
    const float* sums;
  } pending{};
  auto finish_until = [&](int stop) {
    for (; pending.row < stop; ++pending.row, pending.sums += kPanel)
      finish(pending.row, pending.panel, pending.sums);
  };

  Tiles tiles;
  tiles.shape(std::min(bottom - top, kRows));
  for (int i = 0; i < schedule.count(); ++i) {
    const Schedule::Piece now = schedule[i], next = schedule[i + 1];
    const int turns = blocks * (now.to - now.from),
              rows_each = ceil_div(kBlockRows, now.to - now.from);
    const int share = (next.to - next.from) * kStepBytes / kStreams;
    const int fetches = std::max(ceil_div(share * kStreams, turns * kLine), 1);
    Streams streams({weights(next), share, share}, turns * fetches);
    // Going across, each panel also fetches one tile of rows of the next slice.
    const bool more_rows = across && now.to < steps && top + now.panel * kRows < bottom;
    const char* next_rows =
        more_rows ? matmul.x.at(top + now.panel * kRows, now.to * 2 * kSide) : nullptr;
    const int row_fetches = more_rows * ceil_div(kRows, blocks);
    float* sums = all_sums + size_t(across) * now.panel * blocks * kBlockSums;

    for (int row = top; row < bottom; row += kBlockRows, sums += kBlockSums) {
      const int stop = std::min(bottom, row + kBlockRows);
      const bool both = stop - row > kRows, last = now.to == steps;
      if (now.from == 0) clear_sums();
      if (now.from > 0 && !kept) load_sums(sums);
      const char *a = matmul.x.at(row, now.from * 2 * kSide), *b = weights(now);
      int fetched = last ? row : stop;
      if (lora && last && row == top) lora->fetch(top, bottom, left + now.panel);
      for (int step = now.from; step < now.to; ++step, a += kTileBytes, b += kStepBytes) {
        multiply_step(a, both ? a + size_t(steps) * kTileBytes : nullptr, b);
        for (int n = 0; n < fetches; ++n) streams.fetch();
        for (int n = 0; n < row_fetches; ++n, next_rows += kLine)
          __builtin_prefetch(next_rows, 0, 2);
        finish_until(std::min(pending.stop, pending.row + rows_each));
        for (int n = 0; n < rows_each && fetched < stop; ++n) fetch(fetched++, left + now.panel);
      }
      if (lora && last) lora->expand_tile<0, 4>(row, left + now.panel);
      if (lora && last && both) lora->expand_tile<2, 5>(row + kRows, left + now.panel);
      if (last || !kept) store_sums(sums, both);
      if (last) pending = {row, stop, left + now.panel, sums};
    }
  }
  finish_until(pending.stop);
}

}  // namespace OCTAVO_ISA

#endif
