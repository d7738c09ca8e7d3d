// The vector type that every kernel is written over. All of this folder is compiled once for each
// instruction set, into a module and a namespace of its own.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#ifdef __SSE2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

namespace OCTAVO_ISA {

// kRows is how many rows a product keeps in registers, and kAccumulators how many vectors.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kRows = 12, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRows = 6, kAccumulators = 12;
#else
constexpr int kLanes = 4, kRows = 2, kAccumulators = 8;
#endif

#ifdef __AVX512BF16__
constexpr bool kHasPairs = true;  // one instruction multiplies and adds two bfloat16 a lane
#else
constexpr bool kHasPairs = false;
#endif

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504088896341f;
constexpr int kLine = 64;  // bytes in a cache line

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 2)));
typedef int8_t Chars __attribute__((vector_size(kLanes)));

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <class T = Vec>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE void prefetch(const void* from, int bytes) {
  UNROLL for (int at = 0; at < bytes; at += kLine) __builtin_prefetch(static_cast<const char*>(from) + at);
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffff); }
INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

#if defined(__AVX512F__)

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE bool any_at_least(Vec a, float b) { return _mm512_cmp_ps_mask(a, splat(b), _CMP_GE_OQ); }
INLINE Ints widen(Shorts x) { return Ints(_mm512_cvtepi16_epi32(__m256i(x))); }
INLINE Ints widen(Chars x) { return Ints(_mm512_cvtepi8_epi32(__m128i(x))); }
INLINE Shorts to_shorts(Chars x) { return Shorts(_mm256_cvtepi8_epi16(__m128i(x))); }
INLINE Vec from_halves(Shorts x) { return _mm512_cvtph_ps(__m256i(x)); }
INLINE float sum_of(Vec x) { return _mm512_reduce_add_ps(x); }
INLINE float max_of(Vec x) { return _mm512_reduce_max_ps(x); }

#else

#if defined(__AVX2__)
INLINE __m128i low_half(Chars x) { return _mm_cvtsi64_si128(std::bit_cast<int64_t>(x)); }
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE bool any_at_least(Vec a, float b) { return _mm256_movemask_ps(Vec(a >= b)); }
INLINE Ints widen(Shorts x) { return Ints(_mm256_cvtepi16_epi32(__m128i(x))); }
INLINE Ints widen(Chars x) { return Ints(_mm256_cvtepi8_epi32(low_half(x))); }
INLINE Shorts to_shorts(Chars x) { return Shorts(_mm_cvtepi8_epi16(low_half(x))); }
INLINE Vec from_halves(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
#else
INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE bool any_at_least(Vec a, float b) { return a[0] >= b || a[1] >= b || a[2] >= b || a[3] >= b; }
INLINE Ints widen(Shorts x) { return __builtin_convertvector(x, Ints); }
INLINE Ints widen(Chars x) { return __builtin_convertvector(x, Ints); }
INLINE Shorts to_shorts(Chars x) { return __builtin_convertvector(x, Shorts); }
INLINE Vec from_halves(Shorts x) {
  Ints wide = widen(x), size = wide & 0x7fff;
  Ints normal = (size << 13) + (size >= 0x7c00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23));
  Ints positive = size < 0x400 ? Ints(to_floats(size) * 0x1p-24f) : normal;
  return Vec(Bits(positive) | (Bits(wide) & 0x80000000));
}
#endif

INLINE float sum_of(Vec x) {
  float sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += x[i];
  return sum;
}

INLINE float max_of(Vec x) {
  float most = x[0];
  for (int i = 1; i < kLanes; ++i) most = std::max(most, x[i]);
  return most;
}

#endif

// 2^x, and exactly 1 at 0. `Rough` is good to 1e-4, enough for results that become bfloat16.
template <bool Rough = false>
INLINE Vec exp2(Vec x) {
#ifdef __AVX512F__
  Vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  x = max(splat(-127), -max(splat(-127), -x));
  Vec nearest = x + 0x1.8p23f - 0x1.8p23f;
  Vec whole = nearest > x ? nearest - 1 : nearest, f = x - whole;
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
  return p * Vec(Bits(whole + (0x1.8p23f + 127)) << 23);
#endif
}

}  // namespace OCTAVO_ISA
