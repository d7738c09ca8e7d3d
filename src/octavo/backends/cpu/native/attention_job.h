// What attention's tasks work on: the queries, and the context a span at a time.
#pragma once

#include "activations.h"
#include "cache.h"
#include "latent.h"
#include "partition.h"

namespace OCTAVO_ISA {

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

// Beside a 4-bit cache, a query reads its first and its latest tokens from the 8-bit copy.
enum class Part { kMain, kFirst, kLatest };

constexpr int kFineSpans = 3;  // one for the first tokens, and two for a task's latest
static_assert(kTaskQueries + kLatestTokens <= kSpan);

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

  // The start and the stop of what a query sees of a part. Neither falls as the position rises.
  std::pair<int, int> seen(const AttentionTask& task, int position, Part part) const {
    const int start = shape.first_seen(position), stop = shape.horizon(*task.segment, position);
    if (!cache.fine) return {start, stop};
    const int latest = std::max(round_up(position + 1, kSide) - kLatestTokens, kFirstTokens);
    if (part == Part::kFirst) return {start, std::min(stop, kFirstTokens)};
    if (part == Part::kMain) return {std::max(start, kFirstTokens), latest};
    return {std::max(start, latest), stop};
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
  Part part;
  const Cache* cache;
  Leaves leaves;
  alignas(kLine) float centres[kSpan / kCentredTokens][kMaxHeadSize];

  void find(const Job& job, const AttentionTask& task, int index) {
    const int beyond = index - job.shape.last_span(*task.segment, task.stop - 1);
    part = beyond <= 0 ? Part::kMain : beyond == 1 ? Part::kFirst : Part::kLatest;
    cache = part == Part::kMain ? &job.cache : job.cache.fine;
    const int first = job.seen(task, task.start, part).first, unit = job.leaf_unit();
    if (beyond > 0) index = first / kSpan + (beyond == kFineSpans);
    const int end = std::min(job.seen(task, task.stop - 1, part).second, (index + 1) * kSpan);
    start = std::max(index * kSpan, first - first % (unit * kSide));
    count = std::max(start, first) < end ? round_up(ceil_div(end - start, kSide), unit) : 0;
    // The half of a pair that no query sees repeats the other half.
    for (int i = 0; i < count; ++i)
      leaves[i] =
          cache->leaf(*task.segment, task.head, std::clamp(start + i * kSide, first, end - 1));
    const int stop = job.cache.centring ? std::min(start + count * kSide, end) : 0;
    for (int at = start; at < stop; at = round_up(at + 1, kCentredTokens))
      job.cache.centring.centre(task.head, at, centres[at % kSpan / kCentredTokens]);
  }

  Fetcher fetcher() const { return {leaves.data(), count, count ? cache->leaf_bytes : 0}; }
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
    const bool few = queries <= (amx ? kRows : kFusedRows);
    const bool fused = side.fixed || (few && format.encoding != Encoding::kInt4);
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
    if (span.count) std::fill(leaves.begin() + span.count, leaves.end(), leaves[span.count - 1]);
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
    if (count) std::fill(leaves.begin() + count, leaves.end(), leaves[count - 1]);
  }
};

// A task's queries.
struct Queries {
  Operand operand;     // scaled for their dot products with the codes
  const float* units;  // of each, if they are in fixed point
  const float* plain;  // before the balance, as rows, if the keys are centred
};

// One tile of queries, from `first` on, against one span. Writes a partial for each.
void attend_tile(const Job& job, const AttentionTask& task, const Queries& queries, int first,
                 int rows, const Span& span, const MicroTiles& keys, const MicroTiles& values,
                 const Latent& latent, Fetcher& fetcher, float* results);

}  // namespace OCTAVO_ISA
