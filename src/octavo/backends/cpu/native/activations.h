// Functions of single values. Each gives zero for zero, and so keeps padding as it is.
#pragma once

#include "simd.h"

namespace OCTAVO_ISA {

enum class Activation { kSilu, kGelu, kGeluTanh, kQuickGelu, kRelu, kRelu2 };

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp2(x * -kLog2E)); }

INLINE Vec activate(Activation activation, Vec x) {
  if (activation == Activation::kSilu) return x * sigmoid(x);
  if (activation == Activation::kGeluTanh)
    return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f)));
  if (activation == Activation::kQuickGelu) return x * sigmoid(x * 1.702f);
  if (activation == Activation::kRelu) return max(Vec{}, x);
  if (activation == Activation::kRelu2) return max(Vec{}, x) * max(Vec{}, x);
  // The normal distribution's tail, by formula 26.2.17 of Abramowitz and Stegun.
  Vec t = 1 / fma(abs(x), splat(0.2316419f), splat(1)), series = splat(1.330274429f);
  for (float c : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    series = fma(series, t, splat(c));
  Vec tail = 0.3989422804f * exp2(x * x * (-kLog2E / 2)) * series * t;
  return x * (x < 0 ? tail : 1 - tail);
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
