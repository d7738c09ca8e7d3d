// Attention's matmuls on the integers of an int8 or int4 cache, with 16-bit queries and weights.
#pragma once

#include "cache.h"
#include "span.h"

namespace OCTAVO_ISA {

// On AMX, all that can goes through bfloat16.
constexpr bool kFixedSpans = kPrefersFixed || (kHasPairs && !kHasAmx);

// An int4 micro-tile is words of eight depths, as [depth / 8][column]. Neighbouring depths lie in
// the same place of a word's two halves.
constexpr int nibble_word(int depth, int column) { return depth / 8 * kSide + column; }
constexpr int nibble_shift(int depth) { return depth % 8 / 2 * 4 + depth % 2 * 16; }

typedef int16_t Pairs __attribute__((vector_size(sizeof(Vec))));

INLINE Pairs widen_pairs(const char* bytes) {
#if defined(__AVX512F__) && !defined(OCTAVO_EMULATE_AVX512)
  return Pairs(_mm512_cvtepi8_epi16(load<__m256i>(bytes)));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return Pairs(_mm256_cvtepi8_epi16(load<__m128i>(bytes)));
#else
  typedef int8_t Narrow __attribute__((vector_size(sizeof(Vec) / 2)));
  return __builtin_convertvector(load<Narrow>(bytes), Pairs);
#endif
}

// Codes that are read as pairs of 16-bit integers.
template <Encoding E>
struct FixedTile : MicroTile<Encoding::kInt16, true> {
  static constexpr int kBytes = microtile_bytes(E), kStepBytes = kBytes / kSteps;
  using Code = uint8_t;

  static INLINE Bits encode(Vec x) { return MicroTile<E, false>::encode(x); }

  static INLINE void read(const char* microtile, int step, int part, Vec (&out)[1]) {
    if constexpr (E == Encoding::kInt8) {
      out[0] = Vec(widen_pairs(microtile + step * kStepBytes + part * 2 * kLanes));
    } else {
      const Halves words = load<Halves>(microtile + nibble_word(2 * step, part * kLanes) * 4);
      out[0] = Vec(Pairs(words << (12 - step % 4 * 4)) >> 12);
    }
  }
};

// Rounds a query into a row of an int16 operand, and returns what 1 is worth there.
float put_query(const float* x, Operand out, int row);

// As `score`, with the tokens' scales, but not yet the queries' units.
void fixed_score(const Side& keys, int rows, const SpanMatmul& matmul);

// As `weigh`, from weights in float32.
void fixed_weigh(const Side& values, int rows, const SpanMatmul& matmul);

}  // namespace OCTAVO_ISA
