// Functions of single values.
#pragma once

#include "simd.h"

namespace OCTAVO_ISA {

// 2^x, and exactly 1 at 0. `Rough` is good to 1e-4, enough for results that become bfloat16.
template <bool Rough = false>
INLINE Vec exp2(Vec x) {
#ifdef __AVX512F__
  Vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  x = max(splat(-127), x);
#ifdef __AVX2__
  x = _mm256_min_ps(splat(127), x);
  const Vec whole = _mm256_floor_ps(x), f = x - whole;
#else
  x = -max(splat(-127), -x);
  const Vec whole = rounded(x) > x ? rounded(x) - 1 : rounded(x), f = x - whole;
#endif
#endif
  Vec p;
  if constexpr (Rough) {
    p = fma(fma(splat(0.0770680f), f, splat(0.2276437f)), f, splat(0.6951171f));
  } else {
    p = fma(splat(1.8671301e-3f), f, splat(9.0170303e-3f));
    p = fma(fma(fma(p, f, splat(5.5799913e-2f)), f, splat(0.24016445f)), f, splat(0.69315131f));
  }
  p = fma(p, f, splat(1));
#ifdef __AVX512F__
  return _mm512_scalef_ps(p, x);
#else
  return p * Vec(Bits(whole + (kRounder + 127)) << 23);
#endif
}

// Each gives zero for zero, and so keeps padding as it is.
enum class Activation { kSilu, kGelu, kGeluTanh, kQuickGelu, kRelu, kRelu2 };

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp2(x * -kLog2E)); }

// The normal distribution is a quotient of polynomials, fitted to 1e-8 up to where floats reach 1.
INLINE Vec gelu(Vec x) {
  constexpr float kEnd = 5.5f;
  x = max(splat(-kEnd), x);
  const Vec z = x < kEnd ? x : splat(kEnd), square = z * z;
  Vec above = splat(2.27492905e-8f), below = splat(1.19750257e-6f);
  for (float c : {6.35212928e-6f, 1.68827231e-4f, 4.67727007e-3f, 0.0338528007f, 0.398942232f})
    above = fma(above, square, splat(c));
  for (float c : {7.36480069e-5f, 1.8844537e-3f, 0.0286459588f, 0.251522303f, 1.0f})
    below = fma(below, square, splat(c));
  return x * fma(above / below, z, splat(0.5f));
}

INLINE Vec activate(Activation activation, Vec x) {
  if (activation == Activation::kSilu) return x * sigmoid(x);
  if (activation == Activation::kGeluTanh)
    return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f)));
  if (activation == Activation::kQuickGelu) return x * sigmoid(x * 1.702f);
  if (activation == Activation::kRelu) return max(Vec{}, x);
  if (activation == Activation::kRelu2) return max(Vec{}, x) * max(Vec{}, x);
  return gelu(x);
}

// cap * tanh(x / cap). Near zero a series takes over, where the quotient would lose its digits.
INLINE Vec softcap(Vec x, float cap) {
  const Vec y = x * (1 / cap), square = y * y, e = exp2(abs(y) * (-2 * kLog2E));
  Vec series = splat(62.0f / 2835);
  for (float c : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = fma(series, square, splat(c));
  const Vec far = (1 - e) / (1 + e) * cap;
  return square > 0.09f ? (x < 0 ? -far : far) : x * series;
}

}  // namespace OCTAVO_ISA
