// Cuts a step's attention into tasks.
#pragma once

#include "span.h"
#include "step.h"

namespace OCTAVO_ISA {

constexpr int kTaskQueries = 192;  // enough to make decoding a span cheap beside using it

struct AttentionShape {
  int kv_heads, group;  // `group` query heads share a KV head
  int window;           // tokens that a query sees, with its own
  int partial_size;     // floats in one query's result for one span
  bool picked_only;     // nobody reads the other rows

  int first_seen(int position) const { return std::max(position - window + 1, 0); }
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

struct Partition {
  std::vector<AttentionTask> tasks;   // the longest first
  std::vector<AttentionTask> merges;  // split tasks, whole
  int64_t partial_floats = 0;
};

Partition partition(const Step& step, const AttentionShape& shape, int threads);

}  // namespace OCTAVO_ISA
