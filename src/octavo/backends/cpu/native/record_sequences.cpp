// Records the operations that know a row's position, or look at the rows before it.
#include "program.h"

namespace OCTAVO_ISA {

void Program::angles(std::vector<float> frequencies, float scale, Rows out) {
  require(head_.kernels.empty(), "angles need every row");
  require(size_t(out.width) == 2 * frequencies.size(), "angles need two columns a frequency");
  record({out.capacity}, [=, this] { OCTAVO_ISA::angles(pool_, step_, frequencies, scale, out); });
}

void Program::rope(Rows x, Rows angles, bool interleaved, int head_size, Rows out) {
  require(head_.kernels.empty(), "RoPE needs every row");
  require(x.width == out.width && angles.width <= head_size && x.width % head_size == 0,
          "angles do not match the head size");
  record({x.capacity, angles.capacity, out.capacity},
         [=, this] { OCTAVO_ISA::rope(pool_, rows_, x, {angles, interleaved}, head_size, out); });
}

void Program::scale_by_position(Rows x, float beta, int period, Rows out) {
  require(head_.kernels.empty(), "positions need every row");
  require(x.width == out.width && period > 0, "rows differ in width, or the period is empty");
  record({x.capacity, out.capacity}, [=, this] {
    OCTAVO_ISA::scale_by_position(pool_, step_.positions, x, beta, period, out);
  });
}

void Program::attend(Rows qkv, Cache cache, float scale, std::optional<int> window, Vector q_norm,
                     Vector k_norm, float epsilon, std::optional<Rows> angles, bool selected_only,
                     Operand out, bool interleaved, float cap, Vector sinks, bool causal) {
  const int size = cache.head_size, kv_width = cache.heads * size,
            padded = cache.k.microtiles * kSide;
  require(head_.kernels.empty(), "attention needs every row");
  const bool writes = qkv.width != out.width;
  const int count = out.width / size, keys = (count + cache.heads) * cache.k.size;
  const bool plain = !cache.latent || (q_norm.empty() && k_norm.empty() && !angles && writes);
  require(plain && out.width % kv_width == 0 &&
              (!writes || qkv.width == keys + kv_width + out.width * cache.latent),
          "attention's shapes do not match");
  require(!angles || (angles->width <= size && angles->width % 2 == 0),
          "angles do not match the head size");
  encoder_ |= !causal;
  require(window.value_or(1) > 0, "a window must hold a token");
  require(block_size_ == 0 || block_size_ == cache.block_size, "caches differ in block size");
  block_size_ = cache.block_size;
  for (const Cache* each = &cache; each; each = each->fine)
    blocks_ = std::min(blocks_, each->blocks), tables_ = std::max(tables_, each->table + 1);
  if (const Rows& centres = cache.centring.rope.angles; centres.data)
    positions_ = int(std::min<int64_t>(positions_, int64_t(centres.capacity) * kCentredTokens));
  const Heads heads{qkv,
                    count,
                    cache.heads * writes,
                    cache.k.size,
                    size,
                    checked(q_norm, padded),
                    checked(k_norm, padded),
                    epsilon,
                    {angles.value_or(Rows{}), interleaved}};
  const size_t watched_at = std::exchange(watched_width_, watched_width_ + qkv.width * writes);
  const float* sink = checked(sinks, heads.query_heads);
  const int seen = window.value_or(std::numeric_limits<int>::max());
  record({qkv.capacity, out.capacity, angles.value_or(qkv).capacity}, [=, this] {
    if (writes && !step_.watched.empty()) watch(heads, rows_, &step_.watched[watched_at * rows_]);
    OCTAVO_ISA::attend(pool_, step_, heads, cache, scale, cap, sink, seen, causal, selected_only,
                       out);
  });
}

void Program::convolve(Rows x, Vector weight, int taps, Vector bias, bool silu, States states,
                       Rows out) {
  require(head_.kernels.empty(), "a convolution needs every row");
  require(x.width == out.width && x.data != out.data && taps > 1 &&
              weight.size() == size_t(taps) * x.stride &&
              states.bytes >= size_t(taps - 1) * x.stride * sizeof(float),
          "a convolution's shapes do not match");
  const Convolution convolution{weight.data(), checked(bias, x.stride), taps, silu};
  slots_ = std::min(slots_, states.slots);
  record({x.capacity, out.capacity},
         [=, this] { OCTAVO_ISA::convolve(pool_, step_, x, convolution, states, out); });
}

void Program::recur(Rows qkv, Rows gates, Recurrence r, Vector a_log, Vector dt_bias, Vector skip,
                    States states, Rows out) {
  require(head_.kernels.empty(), "a recurrence needs every row");
  require(std::min({r.heads, r.key_heads, r.key_size, r.value_size}) > 0 &&
              r.heads % r.key_heads == 0 && out.width == int64_t(r.heads) * r.value_size &&
              qkv.width == 2 * int64_t(r.key_heads) * r.key_size + out.width &&
              gates.width == r.heads << skip.empty() && r.dtype <= Encoding::kFloat16 &&
              states.bytes >= r.bytes(),
          "a recurrence's shapes do not match");
  r.a_log = checked(a_log, r.heads, false), r.dt_bias = checked(dt_bias, r.heads, false);
  r.skip = checked(skip, r.heads);
  slots_ = std::min(slots_, states.slots);
  record({qkv.capacity, gates.capacity, out.capacity},
         [=, this] { OCTAVO_ISA::recur(pool_, step_, qkv, gates, r, states, out); });
}

}  // namespace OCTAVO_ISA
