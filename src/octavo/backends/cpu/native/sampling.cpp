#include "sampling.h"

#include <cmath>
#include <span>
#include <utility>

#include "activations.h"
#include "pool.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kChunk = 256;  // floats are summed within a chunk, and chunks in double

using Floats = std::span<float>;  // whole vectors

float highest(Floats x) {
  Vec most = splat(-kInfinity);
  for (size_t i = 0; i < x.size(); i += kLanes) most = max(most, load(&x[i]));
  return max_of(most);
}

bool all_finite(Floats x) {
  Bits exponents{};
  for (size_t i = 0; i < x.size(); i += kLanes) exponents |= Bits(abs(load(&x[i]))) + 0x800000;
  return !any_at_least(to_floats(Ints(exponents >> 31)), 1);
}

// Calls f(index) for each value that is at least `floor`, which f may raise.
template <class F>
INLINE void each_at_least(Floats x, const float& floor, F&& f) {
  for (size_t i = 0; i < x.size(); i += kLanes)
    if (any_at_least(load(&x[i]), floor))
      for (size_t j = i; j < i + kLanes; ++j)
        if (x[j] >= floor) f(int(j));
}

// The sum of f(index) over the vectors of one chunk, or of all.
template <class F>
INLINE double chunk_sum(size_t start, size_t size, F&& f) {
  Vec sum{};
  for (size_t i = start; i < std::min(size, start + kChunk); i += kLanes) sum += f(i);
  return sum_of(sum);
}

template <class F>
INLINE double sum(size_t size, F&& f) {
  double total = 0;
  for (size_t start = 0; start < size; start += kChunk) total += chunk_sum(start, size, f);
  return total;
}

double count_from(Floats x, float floor) {
  return sum(x.size(), [&](size_t i) { return load(&x[i]) >= floor ? splat(1) : Vec{}; });
}

double mass_from(Floats x, float floor) {
  return sum(x.size(), [&](size_t i) { return load(&x[i]) >= floor ? load(&x[i]) : Vec{}; });
}

// Copies the values that are at least `floor`, padded to whole vectors. `to` may be x's own memory.
Floats keep_from(Floats x, float floor, float* to) {
  size_t count = 0;
  for (size_t i = 0; i < x.size(); i += kLanes) {
    const Vec each = load(&x[i]);
#if defined(__AVX512F__) && !defined(OCTAVO_EMULATE_AVX512)
    const __mmask16 kept = _mm512_cmp_ps_mask(each, splat(floor), _CMP_GE_OQ);
    store(to + count, _mm512_maskz_compress_ps(kept, each));
    count += std::popcount(kept);
#else
    if (!any_at_least(each, floor)) continue;
    UNROLLED (int j = 0; j < kLanes; ++j) to[count] = each[j], count += each[j] >= floor;
#endif
  }
  while (count % kLanes) to[count++] = 0;
  return {to, count};
}

// The highest floor in [low, 1] at which `measure` still reaches `target`. It bisects the bits of
// the floor instead of sorting, and drops the weights that are out of the race as it goes.
float find_floor(Floats weights, float low, double target, double (*measure)(Floats, float)) {
  thread_local Scratch scratch;
  float* kept = scratch.get<float>(weights.size());
  uint32_t good = std::bit_cast<uint32_t>(low), bad = std::bit_cast<uint32_t>(1.0f) + 1;
  while (bad - good > 1) {
    const uint32_t middle = good + (bad - good) / 2;
    const float floor = std::bit_cast<float>(middle);
    const bool enough = measure(weights, floor) >= target;
    (enough ? good : bad) = middle;
    if (enough && weights.size() > kChunk && 2 * count_from(weights, floor) < weights.size())
      weights = keep_from(weights, floor, kept);
  }
  return std::bit_cast<float>(good);
}

void penalize(Floats logits, const Penalties& p) {
  thread_local Scratch scratch;
  int* marks = scratch.get<int>(logits.size());  // zero, or 1 + a token's count in the answer
  for (int i = 0; i < int(p.tokens.size()); ++i)
    marks[p.tokens[i]] = std::max(marks[p.tokens[i]], 1) + (i >= p.prompt_length);
  for (int token : p.tokens) {
    const int count = std::exchange(marks[token], 0) - 1;
    float& logit = logits[token];
    if (count >= 0) logit = logit > 0 ? logit / p.repetition : logit * p.repetition;
    if (count > 0) logit -= p.presence + p.frequency * count;
  }
}

int sample_token(Floats logits, int vocab, const SamplingMetadata& metadata) {
  thread_local Scratch scratch;
  const Floats work(scratch.get<float>(logits.size()), logits.size());
  if (metadata.allowed || !metadata.bias.empty() || metadata.penalties) {
    std::copy(logits.begin(), logits.end(), work.begin());
    logits = work;
    for (int t = 0; metadata.allowed && t < vocab; ++t)
      logits[t] = (*metadata.allowed)[t / 8] >> t % 8 & 1 ? logits[t] : -kInfinity;
    for (auto [token, bias] : metadata.bias) logits[token] += bias;
    if (metadata.penalties) penalize(logits, *metadata.penalties);
  }
  float most = highest(logits);
  int token = kNoToken;
  if (!std::isfinite(most)) return token;
  if (metadata.temperature == 0) {
    each_at_least(logits, most, [&](int i) { token = i, most = kInfinity; });
    return token;
  }

  const float sharpness = kLog2E / metadata.temperature;
  for (size_t i = 0; i < work.size(); i += kLanes)
    store(&work[i], exp2((load(&logits[i]) - most) * sharpness));
  float floor = std::max(metadata.min_p, std::numeric_limits<float>::min());
  if (metadata.top_k) floor = find_floor(work, floor, metadata.top_k, count_from);
  if (metadata.top_p < 1) {
    const double target = std::max(metadata.top_p * mass_from(work, floor), 1.0);
    floor = find_floor(work, floor, target, mass_from);
  }

  double point = metadata.uniform * mass_from(work, floor);
  for (size_t start = 0; start < work.size(); start += kChunk) {
    const Floats chunk = work.subspan(start, std::min<size_t>(kChunk, work.size() - start));
    const double mass = mass_from(chunk, floor);
    if (point >= mass) {
      point -= mass;
      continue;
    }
    each_at_least(chunk, floor, [&](int i) {
      if (point >= 0) token = int(start) + i, point -= chunk[i];
    });
    return token;
  }
  each_at_least(work, floor, [&](int i) { token = i; });  // rounding carried the point past the end
  return token;
}

std::vector<std::pair<int, float>> likeliest(Floats logits, int count) {
  auto better = [](auto a, auto b) {
    return a.second != b.second ? a.second > b.second : a.first < b.first;
  };
  std::vector<std::pair<int, float>> heap;  // the worst on top
  float floor = count ? std::numeric_limits<float>::lowest() : kInfinity;
  each_at_least(logits, floor, [&](int token) {
    heap.emplace_back(token, logits[token]);
    std::push_heap(heap.begin(), heap.end(), better);
    if (int(heap.size()) <= count) return;
    std::pop_heap(heap.begin(), heap.end(), better);
    heap.pop_back();
    floor = heap.front().second;
  });
  std::sort_heap(heap.begin(), heap.end(), better);
  return heap;
}

}  // namespace

SamplerOutput sample(float* row, int vocab, const LogitsRequest& wanted) {
  const Floats logits(row, round_up(vocab, kLanes));
  std::fill(logits.begin() + vocab, logits.end(), 0.0f);
  if (!all_finite(logits)) return {kNoToken, 0, 0, {}};
  std::fill(logits.begin() + vocab, logits.end(), -kInfinity);
  const SamplingMetadata* metadata = std::get_if<SamplingMetadata>(&wanted.target);
  const int token =
      metadata ? sample_token(logits, vocab, *metadata) : std::get<int>(wanted.target);
  if (!wanted.logprobs || token == kNoToken) return {token, 0, 0, {}};

  const float most = highest(logits), own = logits[token];
  const double total =
      sum(logits.size(), [&](size_t i) { return exp2((load(&logits[i]) - most) * kLog2E); });
  const double shift = most + std::log(total);
  const int ahead = int(count_from(logits, std::nextafter(own, kInfinity)));
  const int tied = int(std::count(row, row + token, own));
  auto top = likeliest(logits, *wanted.logprobs);
  for (auto& [_, logit] : top) logit = float(logit - shift);
  return {token, float(own - shift), 1 + ahead + tied, std::move(top)};
}

}  // namespace OCTAVO_ISA
