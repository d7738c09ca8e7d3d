// Cuts matmuls and attention into tasks for threads.
#pragma once

#include "batch.h"
#include "span.h"

namespace OCTAVO_ISA {

// A task's share of the operand, a slice of one panel and its sums stay in a level 2 cache.
constexpr int kTaskRows = kHasAmx ? 256 : kLanes > 8 ? 192 : 96;
constexpr int kTaskPanels = kHasAmx ? 16 : 8;  // at that many rows

// The rows and the panels of a task, each as start and stop.
using MatmulTask = std::array<int, 4>;

// Of even blocks, in whole tiles.
constexpr int block_rows(int rows) {
  return round_up(ceil_div(rows, ceil_div(rows, kTaskRows)), kRows);
}

// Blocks of rows by groups of panels.
struct MatmulPartition {
  int rows, panels, block_rows, groups;

  int count() const { return ceil_div(rows, block_rows) * groups; }

  MatmulTask task(int index) const {
    const int top = index / groups * block_rows;
    const int64_t group = index % groups;
    return {top, std::min(rows, top + block_rows), int(group * panels / groups),
            int((group + 1) * panels / groups)};
  }
};

// The tasks of a `gemv` keep enough panels to read side by side.
MatmulPartition partition(int rows, int panels, size_t panel_bytes, int threads, bool gemv);

constexpr int kTaskQueries = 192;  // enough to make decoding a span cheap beside using it

// Floats in one query's result for one span: whole tiles of channels, and a line of totals.
constexpr int partial_size(int head_size) {
  return round_up(head_size, kWidestTile * kSide) + kSide;
}

struct AttentionShape {
  int kv_heads, group;  // `group` query heads share a KV head
  int window;           // tokens that a query sees, with its own
  int partial_size;
  bool selected_only;  // nobody reads the other rows
  bool causal = true;  // if not, the window reaches as far ahead
  int fine_spans = 0;  // of an 8-bit copy, which are numbered after a task's last one

  int first_seen(int position) const { return std::max(position - window + 1, 0); }
  // The first position after those that a query sees.
  int horizon(const Segment& s, int position) const {
    return position + (causal ? 1 : std::min(window, s.start + s.length - position));
  }
  int last_span(const Segment& s, int position) const { return (horizon(s, position) - 1) / kSpan; }
};

// The queries of some tokens that share one KV head, against some spans.
struct AttentionTask {
  const Segment* segment;
  int head;
  int start, stop;  // positions
  int first_span, last_span;
  int64_t partials =
      -1;  // if its queries are split over tasks, where their first span's result goes

  int64_t cost() const { return int64_t(stop - start + 1) * (last_span - first_span + 1); }
};

struct AttentionPartition {
  std::vector<AttentionTask> tasks;   // the longest first
  std::vector<AttentionTask> merges;  // split tasks, whole
  int64_t partial_floats = 0;
};

AttentionPartition partition(const Batch& step, const AttentionShape& shape, int threads);

}  // namespace OCTAVO_ISA
