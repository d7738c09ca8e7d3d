// The instructions that multiply bytes, for each instruction set that has them.
#pragma once

#include "simd.h"

namespace OCTAVO_ISA {

// dot4 adds the products of a lane's four unsigned bytes and four signed ones to its sum. That
// has 32 bits with `kHasWideDot4`. Else it is a pair, each for two of the products, which may wrap.
// On Arm both sides are signed.
#ifdef OCTAVO_NEON
constexpr bool kSignedDot4 = true;
#else
constexpr bool kSignedDot4 = false;
#endif

#ifdef __AVX2__

constexpr bool kHasDot4 = true;
#ifdef __AVX512VNNI__
constexpr bool kHasWideDot4 = true;
#else
constexpr bool kHasWideDot4 = false;
#endif

INLINE Bits dot4(Bits a, Bits b, Bits sum) {
#if defined(OCTAVO_EMULATE_AVX512)
  return kHasWideDot4 ? Bits(_mm512_dpbusd_epi32(sum, a, b))
                      : Bits(Halves(sum) + Halves(_mm512_maddubs_epi16(a, b)));
#elif defined(__AVX512VNNI__)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  Bits products;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
               : "+v"(sum), "=&v"(products)
               : "v"(a), "v"(b));
#endif
  return sum;
}

#elif defined(OCTAVO_NEON) && defined(__ARM_FEATURE_DOTPROD)

constexpr bool kHasDot4 = true, kHasWideDot4 = true;
INLINE Bits dot4(Bits a, Bits b, Bits sum) {
  return Bits(vdotq_s32(Ints(sum), int8x16_t(a), int8x16_t(b)));
}

#else

constexpr bool kHasDot4 = false, kHasWideDot4 = false;
Bits dot4(Bits a, Bits b, Bits sum);

#endif

// `add_pairs` with no sum to add to.
INLINE Bits multiply_pairs(Bits a, Bits b) {
#if defined(__AVX512F__)
  return Bits(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Bits(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  return add_pairs(a, b, Bits{});
#endif
}

// Of whole numbers.
INLINE Chars to_chars(Vec x) {
#if defined(__AVX512F__)
  return Chars(_mm512_cvtepi32_epi8(_mm512_cvtps_epi32(x)));
#elif defined(__AVX2__)
  const __m128i shorts = __m128i(to_fixed(x));
  return Chars(_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#else
  return __builtin_convertvector(Ints(x + kRounder), Chars);
#endif
}

}  // namespace OCTAVO_ISA
