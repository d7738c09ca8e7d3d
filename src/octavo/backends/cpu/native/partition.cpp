#include "partition.h"

#include "gemv.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kTasksPerThread = 4;
constexpr size_t kLeastTaskBytes = 1 << 20;  // of weights, summed over tiles: streams start slowly
constexpr int64_t kPartialFloats = 1 << 18;  // for each thread, and for at least 16

std::vector<AttentionTask> by_queries(const Batch& step, const AttentionShape& shape, int tokens) {
  std::vector<AttentionTask> tasks;
  for (const Segment& s : step.segments) {
    for (int at = 0; at < s.length; at += tokens) {
      int from = at, to = std::min(s.length, at + tokens);
      while (shape.selected_only && from < to && !step.selected[s.row + from]) ++from;
      while (shape.selected_only && from < to && !step.selected[s.row + to - 1]) --to;
      const int start = s.start + from, stop = s.start + to;
      for (int head = 0; from < to && head < shape.kv_heads; ++head)
        tasks.push_back({&s, head, start, stop, shape.first_seen(start) / kSpan,
                         shape.last_span(s, stop - 1) + shape.fine_spans});
    }
  }
  return tasks;
}

}  // namespace

MatmulPartition partition(int rows, int panels, size_t panel_bytes, int threads, bool gemv) {
  const int block_rows = OCTAVO_ISA::block_rows(rows);
  const int blocks = ceil_div(rows, block_rows), widest = kTaskPanels * kTaskRows / block_rows;
  size_t worth = panels * panel_bytes * ceil_div(rows, kRows) / kLeastTaskBytes;
  if (gemv) worth = std::min<size_t>(worth, panels / kGemvPanels);
  const int tasks = threads * int(std::clamp<size_t>(worth / threads, 1, kTasksPerThread));
  const int least = std::min(panels, std::max({tasks / blocks, ceil_div(panels, widest), 1}));
  // Of a few counts from there on, the one that leaves the fewest threads idle at the end.
  auto duration = [&](int groups) {
    return int64_t(ceil_div(blocks * groups, threads)) * ceil_div(panels, groups);
  };
  int best = least;
  for (int groups = least + 1; groups < least + threads && groups <= panels; ++groups)
    if (duration(groups) < duration(best)) best = groups;
  return {rows, panels, block_rows, best};
}

AttentionPartition partition(const Batch& step, const AttentionShape& shape, int threads) {
  const int wanted = threads == 1 ? 1 : threads * kTasksPerThread;
  const int64_t queries = int64_t(step.tokens.size()) * shape.kv_heads * shape.group;
  const int64_t room = kPartialFloats * std::max(threads, 16);
  // Where the context is too long to be split within that room, tasks take fewer queries.
  int64_t needed = 0;
  for (const Segment& s : step.segments)
    needed += int64_t(s.length) * ceil_div(s.start + s.length, kSpan);
  needed *= shape.kv_heads * shape.group * shape.partial_size;
  const int least = (needed > room ? 2 : 4) * kRows;
  const int each = int(std::clamp<int64_t>(queries / wanted / kRows * kRows, least, kTaskQueries));
  const std::vector<AttentionTask> whole = by_queries(step, shape, std::max(each / shape.group, 1));

  // A task that would keep the other threads waiting is split along the context.
  int64_t total = 0;
  for (const AttentionTask& task : whole) total += task.cost();
  const int64_t fair = std::max<int64_t>(total / wanted, 1);
  AttentionPartition result;
  for (AttentionTask task : whole) {
    const int spans = task.last_span - task.first_span + 1;
    const int pieces = int(std::min<int64_t>(spans, (task.cost() + fair - 1) / fair));
    const int64_t per_span = int64_t(task.stop - task.start) * shape.group * shape.partial_size;
    if (pieces == 1 || result.partial_floats + spans * per_span > room) {
      result.tasks.push_back(task);
      continue;
    }
    task.partials = result.partial_floats;
    result.partial_floats += spans * per_span;
    result.merges.push_back(task);
    for (int64_t i = 0; i < pieces; ++i) {
      const int from = int(i * spans / pieces), to = int((i + 1) * spans / pieces);
      result.tasks.push_back({task.segment, task.head, task.start, task.stop,
                              task.first_span + from, task.first_span + to - 1,
                              task.partials + from * per_span});
    }
  }
  std::stable_sort(result.tasks.begin(), result.tasks.end(),
                   [](const auto& a, const auto& b) { return a.cost() > b.cost(); });
  return result;
}

}  // namespace OCTAVO_ISA
