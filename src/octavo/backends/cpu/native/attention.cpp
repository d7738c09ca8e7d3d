// A query's softmax is taken over each span alone, and the spans' results are merged in order of
// position. What a query does not see adds exact zeros. Its result is therefore the same whichever
// queries it runs with, and however its spans are spread over threads.
#include "attention.h"

#include "amx.h"
#include "attention_job.h"
#include "fixed_span.h"
#include "whole.h"

namespace OCTAVO_ISA {
namespace {

// The queries for one side of the cache.
template <class Read>
Queries prepare(const Job& job, const AttentionTask& task, const Side& side, Scratch& memory,
                Read read) {
  const Centring& centring = job.cache.centring;
  const int count = job.queries(task), padded = side.microtiles * kSide;
  const size_t room = Operand::room(count, side.size) / sizeof(float);
  float *floats = memory.get<float>(room + count * (padded + 1)), *plain = floats + room;
  float* units = side.fixed ? plain + count * padded : nullptr;
  const Operand to{reinterpret_cast<char*>(floats), count, side.size,
                   side.fixed ? Encoding::kInt16 : side.format.plain().encoding};
  const float scale = job.scale * kLog2E * side.factor(task.head);
  for (int query = 0; query < count; ++query) {
    alignas(kLine) float x[kMaxHeadSize];
    const int later = std::min(query + kRows, count - 1);
    job.heads.fetch(job.row(task, later), job.head(task, later));
    (job.heads.*read)(job.row(task, query), job.head(task, query), x);
    for (int i = 0; i < centring.padded; i += kLanes) {
      store(plain + query * padded + i, load(x + i) * (job.scale * kLog2E));
      store(x + i, load(x + i) / load(centring.balance + task.head * padded + i));
    }
    if (side.rotated()) hadamard(x, side.size);
    if (units) units[query] = put_query(x, to, query) * scale;
    for (int i = 0; !units && i < padded; i += kLanes) to.put(to.at(query, i), load(x + i) * scale);
    to.clear_padding(query);
  }
  return {to, units, plain};
}

// Unless the task is `cold`, the one before it has fetched its first span.
void run_task(const Job& job, const AttentionTask& task, bool cold,
              const AttentionTask* following) {
  const Cache& cache = job.cache;
  const int count = job.queries(task), width = cache.v.microtiles * kSide;
  const bool paired = cache.k.format.paired, split = task.partials >= 0;
  Span spans[2];
  spans[0].find(job, task, task.first_span);
  if (cold) spans[0].fetcher().finish();

  thread_local Scratch query_memory, latent_memory, result_memory, decoded_memory;
  const Queries queries = prepare(job, task, cache.k, query_memory, &Heads::query);
  Latent latent;
  if (cache.latent)
    latent.queries = prepare(job, task, cache.v, latent_memory, &Heads::latent_query).operand;
  float* merged = result_memory.get<float>(size_t(count + kRows) * job.shape.partial_size);
  float* latest = job.partial(merged, count).sums;
  const size_t channel_bytes = kSpan * (paired ? 2 : 4), value_bytes = channel_bytes * width;
  const size_t key_bytes = channel_bytes * cache.k.microtiles * kSide;
  char* decoded = decoded_memory.get<char>(key_bytes + (value_bytes << cache.latent));

  Tiles tiles;
  for (int done = 0; task.first_span + done <= task.last_span; ++done) {
    Span &span = spans[done % 2], &next = spans[1 - done % 2];
    next.count = 0;
    if (task.first_span + done < task.last_span) {
      next.find(job, task, task.first_span + done + 1);
    } else if (following) {
      next.find(job, *following, following->first_span);
    }
    Fetcher fetcher = next.fetcher();
    const MicroTiles keys(span.cache->k, true, span, count, decoded);
    const MicroTiles values(span.cache->v, false, span, cache.latent ? INT32_MAX : count,
                            decoded + key_bytes);
    if (cache.latent)
      latent.fill(values, cache.v.microtiles, span.count, decoded + key_bytes + value_bytes);
    for (int first = 0; first < count; first += kRows) {
      const int rows = std::min(kRows, count - first);
      if (job.on_amx()) tiles.shape(rows);
      float* results = done ? latest : job.partial(merged, first).sums;
      if (split)
        results =
            job.partial(job.split_results + task.partials, int64_t(done) * count + first).sums;

      attend_tile(job, task, queries, first, rows, span, keys, values, latent, fetcher, results);
      for (int r = 0; done && !split && r < rows; ++r)
        job.partial(merged, first + r).merge(job.partial(latest, r));
    }
    fetcher.finish();
  }
  for (int query = 0; !split && query < count; ++query)
    job.finish(task, query, job.partial(merged, query));
}

void merge_task(const Job& job, const AttentionTask& task) {
  float* results = job.split_results + task.partials;
  const int count = job.queries(task);
  for (int query = 0; query < count; ++query) {
    const Partial merged = job.partial(results, query);
    for (int64_t span = 1; span <= task.last_span - task.first_span; ++span)
      merged.merge(job.partial(results, span * count + query));
    job.finish(task, query, merged);
  }
}

void attend_paged(Pool& pool, const Batch& step, const Heads& heads, const Cache& cache,
                  AttentionShape shape, float scale, float cap, const float* sinks, Operand out) {
  if (heads.kv_heads) write_cache(pool, step, heads, cache);
  shape.fine_spans = cache.fine ? kFineSpans : 0;
  const AttentionPartition parts = partition(step, shape, pool.threads());
  thread_local Scratch split_memory;
  float* split_results = split_memory.get<float>(parts.partial_floats);
  const Job job{heads, cache, shape, scale, cap * kLog2E, sinks, out, split_results};
  // Where there are plenty, a thread takes a few tasks at once, and so knows what to fetch next.
  const int count = int(parts.tasks.size()), grain = std::clamp(count / (8 * pool.threads()), 1, 4);
  pool.run(count, grain, [&](int i) {
    const bool more = (i + 1) % grain && i + 1 < count;
    run_task(job, parts.tasks[i], i % grain == 0, more ? &parts.tasks[i + 1] : nullptr);
  });
  pool.run(int(parts.merges.size()), [&](int i) { merge_task(job, parts.merges[i]); });
}

}  // namespace

void attend(Pool& pool, const Batch& step, const Heads& heads, const Cache& cache, float scale,
            float cap, const float* sinks, int window, bool causal, bool selected_only,
            Operand out) {
  const AttentionShape shape{cache.heads,   heads.query_heads / cache.heads,
                             window,        partial_size(cache.head_size),
                             selected_only, causal};
  const bool plain = !cap && !sinks && !cache.latent && heads.kv_heads;
  if (!causal && plain && can_attend_whole(heads, out)) {
    std::vector<const Segment*> whole;
    Batch rest{step.tokens, {}, {}, step.selected, {}};
    for (const Segment& s : step.segments)
      s.length <= kLongestWhole ? whole.push_back(&s) : rest.segments.push_back(s);
    attend_whole(pool, step, whole, heads, shape, scale, out);
    return attend_paged(pool, rest, heads, cache, shape, scale, cap, sinks, out);
  }
  attend_paged(pool, step, heads, cache, shape, scale, cap, sinks, out);
}

}  // namespace OCTAVO_ISA
