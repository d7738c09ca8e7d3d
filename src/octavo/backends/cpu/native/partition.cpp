#include "partition.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kTasksPerThread = 4;
constexpr int64_t kMostPartialFloats = 4 << 20;

std::vector<AttentionTask> by_queries(const Step& step, const AttentionShape& shape, int tokens) {
  std::vector<AttentionTask> tasks;
  for (const Segment& s : step.segments) {
    for (int at = 0; at < s.length; at += tokens) {
      int from = at, to = std::min(s.length, at + tokens);
      while (shape.picked_only && from < to && !step.picked[s.row + from]) ++from;
      const int start = s.start + from, stop = s.start + to;
      for (int head = 0; from < to && head < shape.kv_heads; ++head)
        tasks.push_back(
            {&s, head, start, stop, shape.first_seen(start) / kSpan, (stop - 1) / kSpan});
    }
  }
  return tasks;
}

}  // namespace

Partition partition(const Step& step, const AttentionShape& shape, int threads) {
  const int wanted = threads == 1 ? 1 : threads * kTasksPerThread;
  const int64_t queries = int64_t(step.tokens.size()) * shape.kv_heads * shape.group;
  const int each =
      int(std::clamp<int64_t>(queries / wanted / kRows * kRows, 4 * kRows, kTaskQueries));
  const std::vector<AttentionTask> whole = by_queries(step, shape, std::max(each / shape.group, 1));

  // A task that would keep the other threads waiting is split along the context.
  int64_t total = 0;
  for (const AttentionTask& task : whole) total += task.cost();
  const int64_t fair = std::max<int64_t>(total / wanted, 1);
  Partition result;
  for (AttentionTask task : whole) {
    const int spans = task.last_span - task.first_span + 1;
    const int pieces = int(std::min<int64_t>(spans, (task.cost() + fair - 1) / fair));
    const int64_t per_span = int64_t(task.stop - task.start) * shape.group * shape.partial_size;
    if (pieces == 1 || result.partial_floats + spans * per_span > kMostPartialFloats) {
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
