// The AVX-512 instructions that the kernels use, written out after Intel's pseudocode, so that
// `make test-avx512` checks those kernels on a processor that has only AVX2.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cmath>
#include <cstdint>

namespace emulated {

template <class T, int Count>
using Vector [[gnu::vector_size(sizeof(T) * Count)]] = T;
using Floats = Vector<float, 16>;
using Ints = Vector<int32_t, 16>;
using Shorts = Vector<int16_t, 32>;
using Bytes = Vector<uint8_t, 64>;

// A vector of f(0), f(1) and so on.
template <class V, class F>
V lanes(F f) {
  V out;
  for (int i = 0; i < int(sizeof out / sizeof out[0]); ++i) out[i] = f(i);
  return out;
}

inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? x * 0 : x; }
inline float bfloat16(int16_t x) { return flushed(std::bit_cast<float>(uint32_t(x) << 16)); }

inline Floats fmadd(Floats a, Floats b, Floats c) {
  return lanes<Floats>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline int at_least(Floats a, Floats b) {
  int mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (a[i] >= b[i]) << i;
  return mask;
}
inline Floats fraction(Floats x) {
  return lanes<Floats>([&](int i) { return std::isinf(x[i]) ? 0 : x[i] - std::floor(x[i]); });
}
inline Floats scalef(Floats a, Floats b) {
  return lanes<Floats>([&](int i) { return float(a[i] * std::exp2(double(std::floor(b[i])))); });
}
inline Floats from_halves(Vector<uint16_t, 16> x) {
  return lanes<Floats>([&](int i) { return _cvtsh_ss(x[i]); });
}
inline Ints nearest(Floats x) {
  return lanes<Ints>([&](int i) { return _mm_cvtss_si32(_mm_set_ss(x[i])); });
}
inline Shorts mulhrs(Shorts a, Shorts b) {
  return lanes<Shorts>([&](int i) { return int16_t((a[i] * b[i] + 0x4000) >> 15); });
}
inline Ints madd(Shorts a, Shorts b) {
  return lanes<Ints>(
      [&](int i) { return int32_t(int64_t(a[2 * i]) * b[2 * i] + a[2 * i + 1] * b[2 * i + 1]); });
}
inline Floats dpbf16(Floats sum, Shorts a, Shorts b) {
  return lanes<Floats>([&](int i) {
    const float odd = std::fma(bfloat16(a[2 * i + 1]), bfloat16(b[2 * i + 1]), flushed(sum[i]));
    return flushed(std::fma(bfloat16(a[2 * i]), bfloat16(b[2 * i]), flushed(odd)));
  });
}
inline Vector<uint16_t, 16> to_bfloat16(Floats x) {
  return lanes<Vector<uint16_t, 16>>([&](int i) {
    const uint32_t bits = std::bit_cast<uint32_t>(flushed(x[i]));
    return x[i] != x[i] ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  });
}
inline Bytes lookup(Bytes low, Bytes index, Bytes high) {
  return lanes<Bytes>([&](int i) { return (index[i] & 64 ? high : low)[index[i] & 63]; });
}
inline Bytes shuffle(Bytes table, Bytes index) {
  return lanes<Bytes>(
      [&](int i) { return index[i] & 128 ? 0 : table[i / 16 * 16 + index[i] % 16]; });
}
inline Bytes interleave(Bytes a, Bytes b, int from) {
  return lanes<Bytes>([&](int i) { return (i % 2 ? b : a)[i / 16 * 16 + from + i % 16 / 2]; });
}

}  // namespace emulated

#define __AVX512F__ 1
#define OCTAVO_EMULATE_AVX512
#ifdef OCTAVO_EMULATE_VNNI
#define __AVX512VNNI__ 1  // only now, or the header above would want the real ones
#endif
#define AS(type, x) emulated::type(x)
#define CONVERT(from, to, x) \
  __builtin_convertvector((emulated::Vector<from, 16>)(x), emulated::Vector<to, 16>)

#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_max_ps emulated::max
#define _mm512_scalef_ps emulated::scalef
#define _mm512_cvtps_epi32 emulated::nearest
#define _mm512_cvtneps_pbh emulated::to_bfloat16
#define _mm512_cmp_ps_mask(a, b, how) emulated::at_least(a, b)
#define _mm512_reduce_ps(x, how) emulated::fraction(x)
#define _mm512_cvtph_ps(x) emulated::from_halves((emulated::Vector<uint16_t, 16>)(x))
#define _mm512_cvtepi8_epi32(x) CONVERT(int8_t, int32_t, x)
#define _mm512_cvtepi16_epi32(x) CONVERT(int16_t, int32_t, x)
#define _mm512_cvtepi32_epi16(x) CONVERT(int32_t, int16_t, x)
#define _mm512_set1_epi8(x) __m512i(emulated::Bytes{} + uint8_t(x))
#define _mm512_mulhrs_epi16(a, b) emulated::mulhrs(AS(Shorts, a), AS(Shorts, b))
#define _mm512_madd_epi16(a, b) emulated::madd(AS(Shorts, a), AS(Shorts, b))
#define _mm512_dpbf16_ps(sum, a, b) emulated::dpbf16(sum, AS(Shorts, a), AS(Shorts, b))
#define _mm512_shuffle_epi8(a, b) emulated::shuffle(AS(Bytes, a), AS(Bytes, b))
#define _mm512_unpacklo_epi8(a, b) emulated::interleave(AS(Bytes, a), AS(Bytes, b), 0)
#define _mm512_unpackhi_epi8(a, b) emulated::interleave(AS(Bytes, a), AS(Bytes, b), 8)
#define _mm512_permutex2var_epi8(low, index, high) \
  __m512i(emulated::lookup(AS(Bytes, low), AS(Bytes, index), AS(Bytes, high)))
