// The vector type that every kernel is written over. All of this folder is compiled once for each
// instruction set, into a module and a namespace of its own.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>
#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16") for

namespace OCTAVO_ISA {

// kRows is how many rows a matmul keeps in registers, and kAccumulators how many vectors.
#if defined(__AMX_BF16__)
constexpr int kLanes = 16, kRows = 16, kAccumulators = 24;
#elif defined(__AVX512F__)
constexpr int kLanes = 16, kRows = 12, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRows = 6, kAccumulators = 12;
#elif defined(OCTAVO_NEON)
constexpr int kLanes = 4, kRows = 6, kAccumulators = 24;
#else
constexpr int kLanes = 4, kRows = 2, kAccumulators = 8;
#endif

#ifdef __AVX512BF16__
constexpr bool kHasPairs = true;  // one instruction multiplies and adds two bfloat16 a lane
#else
constexpr bool kHasPairs = false;
#endif

#ifdef __AMX_BF16__
constexpr bool kHasAmx = true;  // and it multiplies all bfloat16, since its sums round differently
#else
constexpr bool kHasAmx = false;
#endif

// Whether 16-bit integers multiply faster than floats, so that bfloat16 weights become them.
#if defined(__AVX512VNNI__)
constexpr bool kPrefersFixed = !kHasPairs;
#elif defined(__SSE2__) && !defined(__AVX512F__)
constexpr bool kPrefersFixed = true;
#else
constexpr bool kPrefersFixed = false;
#endif

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504088896341f;
constexpr int kLine = 64;    // bytes in a cache line
constexpr int kStreams = 4;  // hardware keeps more lines in flight for several than for one

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 4)));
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

// Into the cache of that level.
template <int Level = 1>
INLINE void prefetch(const void* from, int bytes) {
  asm volatile("");  // or GCC drops every call of a function that only prefetches
  UNROLLED (int at = 0; at < bytes; at += kLine)
    __builtin_prefetch(static_cast<const char*>(from) + at, 0, 4 - Level);
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffff); }
INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }
INLINE Vec rounded(Vec x) { return x + kRounder - kRounder; }

INLINE Ints lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Ints{I...};
  }(std::make_integer_sequence<int, kLanes>{});
}

// Lane i becomes lane i ^ Step.
template <int Step>
INLINE Vec swapped(Vec x) {
#ifdef __clang__
  return [x]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(x, x, (I ^ Step)...);
  }(std::make_integer_sequence<int, kLanes>{});
#else
  return __builtin_shuffle(x, lane_numbers() ^ Step);
#endif
}

// Interleaves the first or the second halves of two vectors, `Unit` lanes at a time.
template <int Unit, int Half>
INLINE Bits zip(Bits a, Bits b) {
  return [=]<int... I>(std::integer_sequence<int, I...>) {
    constexpr auto from = [](int i) {
      return i / Unit % 2 * kLanes + i / (2 * Unit) * Unit + i % Unit + Half * kLanes / 2;
    };
#ifdef __clang__
    return __builtin_shufflevector(a, b, from(I)...);
#else
    return __builtin_shuffle(a, b, Ints{from(I)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

#ifdef __SSE2__
// Integer sums may be reordered, and the compiler then runs out of registers. This stops it.
INLINE Bits add_in_order(Bits sum, Bits term) {
#if defined(OCTAVO_EMULATE_AVX512)
  sum += term;
#elif defined(__AVX2__)
  asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(term));
#else
  asm("paddd %1, %0" : "+x"(sum) : "x"(term));
#endif
  return sum;
}
#endif

// Each instruction set has these. Lanes that hold two 16-bit integers go by the name of pairs:
//   to_fixed       rounds to 16-bit integers
//   multiply_high  gives (a * b + 2^14) >> 15 for each of a pair
//   add_pairs      adds the two products of a pair to a 32-bit sum, which may wrap
//   look_up        replaces each byte, which is below 16, by that entry of a line of tables
#if defined(__AVX512F__)

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE bool any_at_least(Vec a, float b) { return _mm512_cmp_ps_mask(a, splat(b), _CMP_GE_OQ); }
INLINE Ints widen(Shorts x) { return Ints(_mm512_cvtepi16_epi32(__m256i(x))); }
INLINE Ints widen(Chars x) { return Ints(_mm512_cvtepi8_epi32(__m128i(x))); }
INLINE Shorts to_shorts(Chars x) { return Shorts(_mm256_cvtepi8_epi16(__m128i(x))); }
INLINE Vec from_halves(Shorts x) { return _mm512_cvtph_ps(__m256i(x)); }
INLINE Shorts to_fixed(Vec x) { return Shorts(_mm512_cvtepi32_epi16(_mm512_cvtps_epi32(x))); }
INLINE Bits multiply_high(Bits a, Bits b) {
  return Bits(_mm512_mulhrs_epi16(__m512i(a), __m512i(b)));
}
INLINE Bits look_up(const int8_t* table, Bits x) {
  return Bits(_mm512_shuffle_epi8(load<__m512i>(table), __m512i(x)));
}
INLINE Bits add_pairs(Bits a, Bits b, Bits sum) {
#if defined(__AVX512VNNI__) && !defined(OCTAVO_EMULATE_AVX512)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // the intrinsic spills
  return sum;
#else
  return add_in_order(sum, Bits(_mm512_madd_epi16(__m512i(a), __m512i(b))));
#endif
}

#elif defined(__AVX2__)

INLINE __m128i low_half(Chars x) { return _mm_cvtsi64_si128(std::bit_cast<int64_t>(x)); }
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE bool any_at_least(Vec a, float b) { return _mm256_movemask_ps(Vec(a >= b)); }
INLINE Ints widen(Shorts x) { return Ints(_mm256_cvtepi16_epi32(__m128i(x))); }
INLINE Ints widen(Chars x) { return Ints(_mm256_cvtepi8_epi32(low_half(x))); }
INLINE Shorts to_shorts(Chars x) { return Shorts(_mm_cvtepi8_epi16(low_half(x))); }
INLINE Vec from_halves(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
INLINE Shorts to_fixed(Vec x) {
  const __m256i whole = _mm256_cvtps_epi32(x);
  return Shorts(_mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
}
INLINE Bits multiply_high(Bits a, Bits b) {
  return Bits(_mm256_mulhrs_epi16(__m256i(a), __m256i(b)));
}
INLINE Bits look_up(const int8_t* table, Bits x) {
  return Bits(_mm256_shuffle_epi8(load<__m256i>(table), __m256i(x)));
}
INLINE Bits add_pairs(Bits a, Bits b, Bits sum) {
  return add_in_order(sum, Bits(_mm256_madd_epi16(__m256i(a), __m256i(b))));
}

#elif defined(OCTAVO_NEON)

INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }
INLINE bool any_at_least(Vec a, float b) { return vmaxvq_u32(vcgeq_f32(a, splat(b))); }
INLINE Ints widen(Shorts x) { return vmovl_s16(x); }
INLINE Shorts to_shorts(Chars x) {
  return vget_low_s16(vmovl_s8(vcreate_s8(std::bit_cast<uint32_t>(x))));
}
INLINE Ints widen(Chars x) { return widen(to_shorts(x)); }
INLINE Vec from_halves(Shorts x) { return vcvt_f32_f16(vreinterpret_f16_s16(x)); }
INLINE Shorts to_fixed(Vec x) { return vmovn_s32(vcvtnq_s32_f32(x)); }
INLINE Bits multiply_high(Bits a, Bits b) {
  return Bits(vqrdmulhq_s16(int16x8_t(a), int16x8_t(b)));
}
INLINE Bits look_up(const int8_t* table, Bits x) {
  return Bits(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(x)));
}
INLINE Bits add_pairs(Bits a, Bits b, Bits sum) {
  const Ints low = vmlal_s16(Ints(sum), vmovn_s32(Ints(a)), vmovn_s32(Ints(b)));
  return Bits(vmlal_s16(low, vshrn_n_s32(Ints(a), 16), vshrn_n_s32(Ints(b), 16)));
}

#else

INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE bool any_at_least(Vec a, float b) {
  return a[0] >= b || a[1] >= b || a[2] >= b || a[3] >= b;
}
INLINE Ints widen(Shorts x) { return __builtin_convertvector(x, Ints); }
INLINE Ints widen(Chars x) { return __builtin_convertvector(x, Ints); }
INLINE Shorts to_shorts(Chars x) { return __builtin_convertvector(x, Shorts); }
INLINE Vec from_halves(Shorts x) {
  Ints wide = widen(x), size = wide & 0x7fff;
  Ints normal = (size << 13) + (size >= 0x7c00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23));
  Ints positive = size < 0x400 ? Ints(to_floats(size) * 0x1p-24f) : normal;
  return Vec(Bits(positive) | (Bits(wide) & 0x80000000));
}
INLINE Shorts to_fixed(Vec x) { return __builtin_convertvector(Bits(x + kRounder), Shorts); }
INLINE Bits look_up(const int8_t* table, Bits x) {
  int8_t bytes[sizeof x];
  store(bytes, x);
  for (int8_t& each : bytes) each = table[each];
  return load<Bits>(bytes);
}
INLINE Bits add_pairs(Bits a, Bits b, Bits sum) {
#ifdef __SSE2__
  return add_in_order(sum, Bits(_mm_madd_epi16(__m128i(a), __m128i(b))));
#else
  return sum + Bits((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16)) +
         Bits((Ints(a) >> 16) * (Ints(b) >> 16));
#endif
}
INLINE Bits multiply_high(Bits a, Bits b) {
  auto product = [b](Bits half) { return add_pairs(half, b, Bits{} + 0x4000); };
  return (product(a & 0xffff) >> 15 & 0xffff) | (product(a & 0xffff0000) << 1 & 0xffff0000);
}

#endif

#ifdef __AVX512BF16__
INLINE Bits to_bfloat16(Vec first, Vec second) { return Bits(_mm512_cvtne2ps_pbh(second, first)); }
#else
Bits to_bfloat16(Vec first, Vec second);
#endif

INLINE Vec from_bfloat16(Shorts x) { return Vec(Bits(widen(x)) << 16); }

template <int Step = kLanes / 2>
INLINE float sum_of(Vec x) {
  if constexpr (Step > 0) return sum_of<Step / 2>(x + swapped<Step>(x));
  return x[0];
}

template <int Step = kLanes / 2>
INLINE float max_of(Vec x) {
  if constexpr (Step > 0) return max_of<Step / 2>(max(x, swapped<Step>(x)));
  return x[0];
}

}  // namespace OCTAVO_ISA
