#include "heads.h"

#include <cmath>

namespace OCTAVO_ISA {
namespace {

// The butterflies between the lanes of one vector.
template <int Step = 1>
INLINE Vec mix_lanes(Vec x, int block) {
  if constexpr (Step < kLanes) {
    if (Step >= block) return x;
    const Vec sign = (lane_numbers() & Step) ? splat(-1) : splat(1);
    return mix_lanes<2 * Step>(fma(x, sign, swapped<Step>(x)), block);
  }
  return x;
}

}  // namespace

void Rope::apply(int row, float* __restrict x) const {
  const int half = angles.width / 2;
  const float *cos = angles.row(row), *sin = cos + half;
  auto rotate = [&](int step, int apart) {
    for (int i = 0; i < half; ++i) {
      const float a = x[step * i], b = x[step * i + apart];
      x[step * i] = a * cos[i] - b * sin[i];
      x[step * i + apart] = b * cos[i] + a * sin[i];
    }
  };
  interleaved ? rotate(2, 1) : rotate(1, half);
}

int Heads::read(int row, int index, float* __restrict out) const {
  const int keyed = std::min(index, query_heads + kv_heads);
  const int own = index < query_heads + kv_heads ? key_size : size;
  std::copy_n(qkv.row(row) + keyed * key_size + (index - keyed) * size, own, out);
  std::fill(out + own, out + round_up(own, kSide), 0.0f);
  if (index >= query_heads + kv_heads) return own;
  if (const float* weight = index < query_heads ? q_norm : k_norm) {
    Vec squares{};
    for (int i = 0; i < size; i += kLanes) squares = fma(load(out + i), load(out + i), squares);
    const float scale = 1 / std::sqrt(sum_of(squares) / size + epsilon);
    for (int i = 0; i < size; i += kLanes) store(out + i, load(out + i) * scale * load(weight + i));
  }
  if (rope.angles.data) rope.apply(row, out);
  return own;
}

void watch(const Heads& heads, int rows, float* out) {
  alignas(kLine) float x[kMaxHeadSize];
  for (int row = 0; row < rows; ++row) {
    const float* end = out + heads.qkv.width;
    for (int index = 0; out < end; ++index) out = std::copy_n(x, heads.read(row, index, x), out);
  }
}

void hadamard(float* x, int size) {
  const int block = size & -size;
  const float scale = 1 / std::sqrt(float(block));
  for (int i = 0; i < size; i += kLanes) store(x + i, mix_lanes(load(x + i) * scale, block));
  for (int step = kLanes; step < block; step *= 2) {
    for (int i = 0; i < size; i += kLanes) {
      if (i & step) continue;
      const Vec a = load(x + i), b = load(x + i + step);
      store(x + i, a + b), store(x + i + step, a - b);
    }
  }
}

}  // namespace OCTAVO_ISA
