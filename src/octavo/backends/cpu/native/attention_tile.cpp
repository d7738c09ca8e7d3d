// Scores, softmax and weighted values, for one tile of queries and one span.
#include "attention_job.h"
#include "fixed_span.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kScoreStride = kSpan + kWidestTile * kSide;

// Gives one query's scores, from the position `origin` on, their scales and their centres' part.
void rescale(const Job& job, const Queries& queries, int query, const Span& span,
             const float* scales, int origin, int size, float* scores) {
  const int padded = job.cache.centring.padded;
  const Vec unit = splat(queries.units ? queries.units[query] : 1);
  for (int i = 0; i < size;) {
    const float* centre = span.centres[(origin + i) % kSpan / kCentredTokens];
    Vec sum{};
    for (int j = 0; j < padded; j += kLanes)
      sum = fma(load(queries.plain + query * padded + j), load(centre + j), sum);
    const Vec offset = padded ? splat(sum_of(sum)) : sum;
    const int stop = std::min(size, round_up(origin + i + 1, kCentredTokens) - origin);
    for (; i < stop; i += kLanes)
      store(scores + i, fma(load(scores + i), scales ? load(scales + i) : unit, offset));
  }
}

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

}  // namespace

void attend_tile(const Job& job, const AttentionTask& task, const Queries& queries, int first,
                 int rows, const Span& span, const MicroTiles& keys, const MicroTiles& values,
                 const Latent& latent, Fetcher& fetcher, float* results) {
  const Cache& cache = *span.cache;
  auto seen = [&](int r) { return job.seen(task, job.position(task, first + r), span.part); };
  const int unit = job.leaf_unit(), low = std::max(seen(0).first - span.start, 0) / kSide & -unit;
  const int reach = std::max(seen(rows - 1).second - span.start, 0);
  const int count = std::min(round_up(ceil_div(reach, kSide), unit), span.count) - low;
  for (int r = 0; r < rows; ++r) job.partial(results, r).most() = -kInfinity;
  if (count <= 0) return;

  alignas(kLine) float scores[kRows * kScoreStride];
  alignas(kLine) char weight_bytes[kRows * kSpan * sizeof(float)];
  const Operand weights{weight_bytes, kRows, kSpan, values.format.plain().encoding};
  const SpanMatmul scoring{queries.operand.at(first, 0),
                           &keys.leaves[low],
                           count,
                           cache.k.microtiles,
                           keys.pitch,
                           scores,
                           kScoreStride,
                           fetcher};
  cache.k.fixed ? fixed_score(cache.k, rows, scoring) : score(keys.format, rows, scoring);
  alignas(kLine) float latent_scores[kRows * kScoreStride];
  if (cache.latent)
    score(values.format, rows,
          {latent.queries.at(first, 0), &latent.leaves[low], count, cache.v.microtiles,
           microtile_bytes(values.format.encoding), latent_scores, kScoreStride, fetcher});

  const int origin = span.start + low * kSide, size = count * kSide;
  const bool scaled = cache.v.scaled_by_token();
  const float* key_scales = cache.k.scaled_by_token() ? keys.scales + low * kSide : nullptr;
  const float* value_scales = values.scales + low * kSide;
  for (int r = 0; r < rows; ++r) {
    float* row = scores + r * kScoreStride;
    if (cache.k.groups) rescale(job, queries, first + r, span, key_scales, origin, size, row);
    for (int i = 0; cache.latent && i < size; i += kLanes) {
      const Vec scale = scaled ? load(value_scales + i) : splat(1);
      store(row + i, fma(load(latent_scores + r * kScoreStride + i), scale, load(row + i)));
    }
    for (int i = 0; job.cap && i < size; i += kLanes)
      store(row + i, softcap(load(row + i), job.cap));
    const auto [start, stop] = seen(r);
    std::fill(row, row + std::clamp(start - origin, 0, size), -kInfinity);
    std::fill(row + std::clamp(stop - origin, 0, size), row + size, -kInfinity);
  }
  const auto weigh_row = weights.paired()
                             ? (scaled ? softmax<kHasPairs, true> : softmax<kHasPairs, false>)
                             : (scaled ? softmax<false, true> : softmax<false, false>);
  for (int r = 0; r < rows; ++r)
    weigh_row(scores + r * kScoreStride, count, value_scales, weights.at(r, 0),
              job.partial(results, r));
  const SpanMatmul weighing{
      weights.data, &values.leaves[low],    count,  cache.v.microtiles, values.pitch,
      results,      job.shape.partial_size, fetcher};
  cache.v.fixed ? fixed_weigh(cache.v, rows, weighing) : weigh(values.format, rows, weighing);
}

}  // namespace OCTAVO_ISA
