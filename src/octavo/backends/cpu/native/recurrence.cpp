#include "recurrence.h"

#include <cmath>

namespace OCTAVO_ISA {
namespace {

constexpr int kStrip = 2 * kLanes;
constexpr float kL2Epsilon = 1e-6f;

// What a token does to a head: S = decay S + k u, with u = write (v - recall S k), and its result
// is read S q. They hold the lengths of q and k, which are therefore never normalized themselves.
struct Factors {
  float decay, recall, write, read;
};

float inverse_length(const float* x, int size) {
  Vec squares{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  float total = sum_of(squares);
  for (; i < size; ++i) total += x[i] * x[i];
  return 1 / std::sqrt(total + kL2Epsilon);
}

void find_factors(const Recurrence& r, const float* qkv, const float* gates, Factors* out) {
  float q = 1, k = 1;
  for (int head = 0, group = r.heads / r.key_heads; head < r.heads; ++head) {
    if (!r.skip && head % group == 0) {
      const float* own = qkv + head / group * r.key_size;
      q = inverse_length(own, r.key_size) / std::sqrt(float(r.key_size));
      k = inverse_length(own + r.key_heads * r.key_size, r.key_size);
    }
    const float gate = gates[head] + r.dt_bias[head];
    const float dt = std::max(gate, 0.0f) + std::log1p(std::exp(-std::abs(gate)));
    const float decay = std::exp(-dt * std::exp(r.a_log[head]));
    out[head] = {decay, decay * k, r.skip ? dt : k / (1 + std::exp(-gates[r.heads + head])), q};
  }
}

template <Encoding E>
struct Stored {
  static constexpr int kBytes = kLanes * value_bits(E) / 8;  // of a vector
  using Codes = std::conditional_t<E == Encoding::kFloat32, Bits, Shorts>;

  static INLINE Codes encode(Vec x) {
    return __builtin_convertvector(MicroTile<E, false>::encode(x), Codes);
  }
  static INLINE Vec decode(Codes x) {
    if constexpr (E == Encoding::kFloat32) return Vec(x);
    if constexpr (E == Encoding::kBfloat16) return from_bfloat16(x);
    if constexpr (E == Encoding::kFloat16) return from_halves(x);
  }
};

struct Scan {
  const Recurrence& r;
  Rows qkv, out;
  const Factors* factors;  // [row][head]
  States states;
};

// Takes one strip through a segment. A token's pass over it also finds S k for the next token.
template <Encoding E, bool Delta>
void scan_strip(const Scan& scan, const Segment& s, int head, int column) {
  using S = Stored<E>;
  const Recurrence& r = scan.r;
  const int size = r.key_size, keys = r.key_heads * size, last = s.row + s.length - 1;
  const int own = head / (r.heads / r.key_heads) * size, place = head * r.value_size + column;
  const int columns = std::min(kStrip, r.value_size - column);
  const size_t bytes = size_t(size) * 2 * S::kBytes;
  const size_t offset = (size_t(head) * r.padded_values() + column) / kStrip * bytes;
  thread_local Scratch scratch;
  Vec* __restrict state = scratch.get<Vec>(2 * size);

  const char* source = scan.states.slot(s.source) + offset;
  const float* first_key = scan.qkv.row(s.row) + keys + own;
  Vec recalled[2] = {};
  for (int i = 0; i < size; ++i) {
    UNROLLED (int p = 0; p < 2; ++p) {
      const auto* at = source + (2 * i + p) * S::kBytes;
      const Vec x = state[2 * i + p] = s.start ? S::decode(load<typename S::Codes>(at)) : Vec{};
      if constexpr (Delta) recalled[p] = fma(x, splat(first_key[i]), recalled[p]);
    }
  }

  int row = s.row;
  for (const auto& [count, slot] : s.saves) {
    for (; row < s.row + count; ++row) {
      const Factors f = scan.factors[size_t(row) * r.heads + head];
      const float *q = scan.qkv.row(row) + own, *k = q + keys;
      const float* next_key = scan.qkv.row(std::min(row + 1, last)) + keys + own;
      const float* later = scan.qkv.row(std::min(row + 2, last));
      for (int i = 0; row < last && i < size; i += kLine / 4)
        prefetch(later + own + i, kLine), prefetch(later + keys + own + i, kLine);
      prefetch(later + 2 * keys + place, kStrip * 4);
      prefetch(scan.out.row(row) + place, kStrip * 4);
      Vec v[2] = {}, u[2], y[2] = {};
      const float* values = scan.qkv.row(row) + 2 * keys + place;
      columns == kStrip ? std::memcpy(v, values, sizeof v) : std::memcpy(v, values, columns * 4);
      UNROLLED (int p = 0; p < 2; ++p) {
        u[p] = (Delta ? v[p] - recalled[p] * f.recall : v[p]) * f.write;
        recalled[p] = Vec{};
      }
      // The last token fetches the strip that follows in memory, and mostly in this thread.
      const char* ahead = row == last ? source + bytes : reinterpret_cast<char*>(state);
      for (int i = 0; i < size; ++i, ahead += 2 * S::kBytes) {
        prefetch(ahead, 2 * S::kBytes);
        UNROLLED (int p = 0; p < 2; ++p) {
          const Vec x = S::decode(S::encode(fma(splat(k[i]), u[p], state[2 * i + p] * f.decay)));
          state[2 * i + p] = x;
          y[p] = fma(x, splat(q[i]), y[p]);
          if constexpr (Delta) recalled[p] = fma(x, splat(next_key[i]), recalled[p]);
        }
      }
      Vec results[2];
      UNROLLED (int p = 0; p < 2; ++p)
        results[p] = Delta ? y[p] * f.read : fma(v[p], splat(r.skip[head]), y[p]);
      float* to = scan.out.row(row) + place;
      columns == kStrip ? std::memcpy(to, results, sizeof v)
                        : std::memcpy(to, results, columns * 4);
    }
    char* to = scan.states.slot(slot) + offset;
    for (int i = 0; i < 2 * size; ++i) store(to + i * S::kBytes, S::encode(state[i]));
  }
}

}  // namespace

void recur(Pool& pool, const Batch& step, Rows qkv, Rows gates, const Recurrence& r, States states,
           Rows out) {
  const int rows = int(step.tokens.size()), strips = ceil_div(r.value_size, kStrip);
  thread_local Scratch scratch;
  Factors* factors = scratch.get<Factors>(size_t(rows) * r.heads);
  pool.run(rows, 16, [&](int row) {
    find_factors(r, qkv.row(row), gates.row(row), factors + size_t(row) * r.heads);
    out.clear_padding(row);
  });

  std::vector<const Segment*> longest_first;
  for (const Segment& s : step.segments) longest_first.push_back(&s);
  std::ranges::stable_sort(longest_first, std::greater(), &Segment::length);
  const Scan scan{r, qkv, out, factors, states};
  const int each = r.heads * strips, count = int(longest_first.size()) * each;
  // Strips that follow each other read memory in one stream, but every thread is to get a few.
  const int grain = std::max(each / (4 * pool.threads()), 1);
  Format{r.dtype, false}.visit<Encoding::kFloat16>([&]<class T>(T) {
    const auto run = r.skip ? scan_strip<T::kEncoding, false> : scan_strip<T::kEncoding, true>;
    pool.run(count, grain, [&](int i) {
      run(scan, *longest_first[i / each], i % each / strips, i % strips * kStrip);
    });
  });
}

}  // namespace OCTAVO_ISA
