// A query's softmax is taken over each span alone, and the spans' results are merged in order of
// position. What a query does not see adds exact zeros. Its result is therefore the same whichever
// queries it runs with, and however its spans are spread over threads.
#include "attention.h"

#include "activations.h"
#include "amx.h"
#include "latent.h"
#include "whole.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kScoreStride = kSpan + kWidestTile * kSide;

// A softmax over part of the context: the sum of 2^(score - most) * value for each channel, then
// a line with `most` and the sum of the weights. `most` is -inf while it has seen nothing.
struct Partial {
  float* sums;
  int channels;

  float& most() const { return sums[channels]; }
  float& total() const { return sums[channels + 1]; }

  void merge(Partial next) const {
    if (next.most() == -kInfinity) return;
    if (most() == -kInfinity) return (void)std::copy_n(next.sums, channels + 2, sums);
    const float both = std::max(most(), next.most());
    const Vec a = exp2(splat(most() - both)), b = exp2(splat(next.most() - both));
    for (int i = 0; i < channels; i += kLanes)
      store(sums + i, fma(load(next.sums + i), b, load(sums + i) * a));
    total() = total() * a[0] + next.total() * b[0];
    most() = both;
  }
};

struct Job {
  const Heads& heads;
  const Cache& cache;
  AttentionShape shape;
  float scale, cap;
  const float* sinks;
  Operand out;
  float* split_results;

  Partial partial(float* all, int64_t index) const {
    return {all + index * shape.partial_size, shape.partial_size - kSide};
  }
  bool on_amx() const { return kHasAmx && cache.k.format.paired; }
  int leaf_unit() const { return on_amx() ? 2 : 1; }  // AMX sums two leaves' values at a time
  int queries(const AttentionTask& task) const { return (task.stop - task.start) * shape.group; }
  int position(const AttentionTask& task, int query) const {
    return task.start + query / shape.group;
  }
  int head(const AttentionTask& task, int query) const {
    return task.head * shape.group + query % shape.group;
  }
  int row(const AttentionTask& task, int query) const {
    return task.segment->row + position(task, query) - task.segment->start;
  }

  void finish(const AttentionTask& task, int query, Partial result) const {
    if (sinks) result.total() += exp2(splat(sinks[head(task, query)] * kLog2E - result.most()))[0];
    const float inverse = cache.v.factor(task.head) / result.total();
    for (int i = 0; i < heads.size; i += kLanes)
      store(result.sums + i, load(result.sums + i) * inverse);
    if (cache.v.rotated()) hadamard(result.sums, heads.size);
    out.write(row(task, query), head(task, query) * heads.size, result.sums, heads.size);
  }
};

// The leaves of one span that a task's queries see.
struct Span {
  int start = 0, count = 0;  // the first leaf's position, and how many there are
  Leaves leaves;

  void find(const Job& job, const AttentionTask& task, int index) {
    const Cache& cache = job.cache;
    const int first = job.shape.first_seen(task.start), unit = job.leaf_unit();
    const int end = job.shape.horizon(*task.segment, task.stop - 1);
    start = std::max(index * kSpan, first - first % (unit * kSide));
    count = round_up(ceil_div(std::min((index + 1) * kSpan, end) - start, kSide), unit);
    // The half of a pair that no query sees repeats the other half.
    for (int i = 0; i < count; ++i)
      leaves[i] =
          cache.leaf(*task.segment, task.head, std::clamp(start + i * kSide, first, end - 1));
  }
};

// The keys or the values of a span, as the matmuls read them.
struct MicroTiles {
  Format format;
  int pitch;
  Leaves leaves;
  alignas(kLine) float scales[kSpan];  // if each token has one

  // A few queries decode the cache as they read it. More share one decoded copy, at `to`.
  MicroTiles(const Side& side, bool keys, const Span& span, int queries, char* to)
      : format(side.format) {
    const bool amx = kHasAmx && format.paired;
    const bool fused = queries <= (amx ? kRows : kFusedRows) && format.encoding != Encoding::kInt4;
    const int together = amx && !keys ? 2 : 1;  // leaves whose copied micro-tiles alternate
    const bool copied = !fused && (format.encoding != format.plain().encoding || together > 1);
    if (copied) format = format.plain();
    const int bytes = microtile_bytes(format.encoding);
    pitch = copied ? together * bytes : bytes;
    for (int i = 0; i < span.count; ++i) {
      char* copy = to + ((i & -together) * side.microtiles + (i & (together - 1))) * bytes;
      if (copied) decode(side, keys, span.leaves[i], copy, pitch);
      leaves[i] = copied ? copy : span.leaves[i] + side.codes_at;
    }
    std::fill(leaves.begin() + span.count, leaves.end(), leaves[span.count - 1]);
    for (int i = 0, count = side.scaled_by_token() * span.count; i < count; ++i) {
      const char* from = span.leaves[i] + side.scales_at;
      UNROLLED (int j = 0; j < kSide; j += kLanes)
        store(scales + i * kSide + j, from_bfloat16(load<Shorts>(from + j * 2)));
    }
  }
};

// Latent attention scores the values too, for which it needs them laid out as keys.
struct Latent {
  Operand queries;
  Leaves leaves;

  void fill(const MicroTiles& values, int microtiles, int count, char* to) {
    for (int i = 0; i < count; ++i, to += microtiles * microtile_bytes(values.format.encoding))
      transpose(queries.paired(), values.leaves[i], values.pitch, microtiles, to), leaves[i] = to;
    std::fill(leaves.begin() + count, leaves.end(), leaves[count - 1]);
  }
};

// Turns one query's scores into weights, and notes their highest score and their sum.
template <bool Paired, bool Scaled>
void softmax(const float* scores, int leaves, const float* scales, char* weights, Partial result) {
  const Operand operand{weights, 1, kSpan, Paired ? Encoding::kBfloat16 : Encoding::kFloat32};
  Vec most[kParts];
  for (Vec& each : most) each = splat(-kInfinity);
  for (int leaf = 0; leaf < leaves; ++leaf)
    for (int p = 0; p < kParts; ++p)
      most[p] = max(most[p], load(scores + leaf * kSide + p * kLanes));
  for (int p = 1; p < kParts; ++p) most[0] = max(most[0], most[p]);
  const float highest = result.most() = max_of(most[0]);
  Vec total{};
  auto weight = [&](int token) {
    const Vec own = exp2<Paired>(load(scores + token) - highest);
    total += own;
    return Scaled ? own * load(scales + token) : own;
  };
  constexpr int kChunk = kHasAmx && Paired ? 2 * kSide : kSide;
  for (int at = 0; at < leaves * kSide; at += kChunk, weights += kRows * operand.chunk_bytes()) {
    if constexpr (kChunk > kSide) {
      const Vec first = weight(at);
      store(weights, to_bfloat16(first, weight(at + kSide)));
    } else {
      UNROLLED (int i = 0; i < kSide; i += kLanes)
        operand.put(weights + i * (Paired ? 2 : 4), weight(at + i));
    }
  }
  result.total() = sum_of(total);
}

// One tile of queries, from `first` on, against one span. Writes a partial for each.
void attend_tile(const Job& job, const AttentionTask& task, Operand queries, int first, int rows,
                 const Span& span, const MicroTiles& keys, const MicroTiles& values,
                 const Latent& latent, Fetcher& fetcher, float* results) {
  const Cache& cache = job.cache;
  const int unit = job.leaf_unit();
  const int unseen = std::max(job.shape.first_seen(job.position(task, first)) - span.start, 0);
  const int low = unseen / kSide & -unit;
  const int reach =
      job.shape.horizon(*task.segment, job.position(task, first + rows - 1)) - span.start;
  const int count = std::min(round_up(ceil_div(std::max(reach, 0), kSide), unit), span.count) - low;
  for (int r = 0; r < rows; ++r) job.partial(results, r).most() = -kInfinity;
  if (count <= 0) return;

  alignas(kLine) float scores[kRows * kScoreStride];
  alignas(kLine) char weight_bytes[kRows * kSpan * sizeof(float)];
  const Operand weights{weight_bytes, kRows, kSpan, queries.type};
  score(keys.format, rows,
        {queries.at(first, 0), &keys.leaves[low], count, cache.k.microtiles, keys.pitch, scores,
         kScoreStride, fetcher});
  alignas(kLine) float latent_scores[kRows * kScoreStride];
  if (cache.latent)
    score(values.format, rows,
          {latent.queries.at(first, 0), &latent.leaves[low], count, cache.v.microtiles,
           microtile_bytes(values.format.encoding), latent_scores, kScoreStride, fetcher});

  const int origin = span.start + low * kSide, size = count * kSide;
  const int scaled_keys = cache.k.scaled_by_token() * size;
  const bool scaled = cache.v.scaled_by_token();
  const float *key_scales = keys.scales + low * kSide, *value_scales = values.scales + low * kSide;
  for (int r = 0; r < rows; ++r) {
    float* row = scores + r * kScoreStride;
    UNROLLED (int i = 0; i < scaled_keys; i += kLanes)
      store(row + i, load(row + i) * load(key_scales + i));
    for (int i = 0; cache.latent && i < size; i += kLanes) {
      const Vec scale = scaled ? load(value_scales + i) : splat(1);
      store(row + i, fma(load(latent_scores + r * kScoreStride + i), scale, load(row + i)));
    }
    for (int i = 0; job.cap && i < size; i += kLanes)
      store(row + i, softcap(load(row + i), job.cap));
    const int position = job.position(task, first + r);
    std::fill(row, row + std::clamp(job.shape.first_seen(position) - origin, 0, size), -kInfinity);
    const int horizon = job.shape.horizon(*task.segment, position);
    std::fill(row + std::clamp(horizon - origin, 0, size), row + size, -kInfinity);
  }
  const auto weigh_row = queries.paired()
                             ? (scaled ? softmax<kHasPairs, true> : softmax<kHasPairs, false>)
                             : (scaled ? softmax<false, true> : softmax<false, false>);
  for (int r = 0; r < rows; ++r)
    weigh_row(scores + r * kScoreStride, count, value_scales, weights.at(r, 0),
              job.partial(results, r));
  weigh(values.format, rows,
        {weights.data, &values.leaves[low], count, cache.v.microtiles, values.pitch, results,
         job.shape.partial_size, fetcher});
}

// Unless the task is `cold`, the one before it has fetched its first span.
void run_task(const Job& job, const AttentionTask& task, bool cold,
              const AttentionTask* following) {
  const Cache& cache = job.cache;
  const int count = job.queries(task), width = cache.v.microtiles * kSide;
  const bool paired = cache.k.format.paired, split = task.partials >= 0;
  Span spans[2];
  spans[0].find(job, task, task.first_span);
  if (cold) Fetcher(spans[0].leaves.data(), spans[0].count, cache.leaf_bytes).finish();

  thread_local Scratch query_memory, latent_memory, result_memory, decoded_memory;
  // The queries for one side of the cache, scaled for their dot products with its codes.
  auto prepare = [&](const Side& side, Scratch& memory, auto read) {
    const Operand to{memory.get<char>(Operand::room(count, side.size)), count, side.size,
                     side.format.plain().encoding};
    for (int query = 0; query < count; ++query) {
      alignas(kLine) float x[kMaxHeadSize];
      const int later = std::min(query + kRows, count - 1);
      job.heads.fetch(job.row(task, later), job.head(task, later));
      (job.heads.*read)(job.row(task, query), job.head(task, query), x);
      if (side.rotated()) hadamard(x, side.size);
      for (int i = 0; i < side.microtiles * kSide; i += kLanes)
        to.put(to.at(query, i), load(x + i) * (job.scale * kLog2E * side.factor(task.head)));
      to.clear_padding(query);
    }
    return to;
  };
  const Operand queries = prepare(cache.k, query_memory, &Heads::query);
  Latent latent;
  if (cache.latent) latent.queries = prepare(cache.v, latent_memory, &Heads::latent_query);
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
    Fetcher fetcher(next.leaves.data(), next.count, cache.leaf_bytes);
    const MicroTiles keys(cache.k, true, span, count, decoded);
    const MicroTiles values(cache.v, false, span, cache.latent ? INT32_MAX : count,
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
                  const AttentionShape& shape, float scale, float cap, const float* sinks,
                  Operand out) {
  if (heads.kv_heads) write_cache(pool, step, heads, cache);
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
