// Weights, keys and values are all stored as micro-tiles of 16 x 16 numbers: 16 columns, which
// become the lanes of an accumulator, by 16 steps of the depth that is summed over. This file
// encodes and decodes them.
#pragma once

#include <array>
#include <type_traits>

#include "simd.h"

namespace OCTAVO_ISA {

constexpr int kSide = 16;
constexpr int kParts = kSide / kLanes;  // vectors across a micro-tile

// `Format::visit` counts on this order.
enum class Encoding {
  kFloat32,
  kBfloat16,
  kFloat16,
  kE4M3,
  kE5M2,
  kInt8,
  kInt16,
  kInt4,
  kScaledE4M3,
  kE2M1
};

constexpr int value_bits(Encoding e) {
  using enum Encoding;
  return e == kFloat32                                    ? 32
         : e == kBfloat16 || e == kFloat16 || e == kInt16 ? 16
         : e == kInt4 || e == kE2M1                       ? 4
                                                          : 8;
}
constexpr int microtile_bytes(Encoding e) { return kSide * kSide * value_bits(e) / 8; }
constexpr bool fits_bfloat16(Encoding e) { return e == Encoding::kBfloat16 || value_bits(e) <= 8; }

// Rounds to the nearest float with the given bits, ties to even. Saturates, and keeps NaN.
template <int Exponent, int Mantissa>
INLINE Bits to_small_float(Vec x, float largest) {
  constexpr int bias = (1 << (Exponent - 1)) - 1, dropped = 23 - Mantissa;
  Vec size = abs(x) < largest ? abs(x) : splat(largest);
  Bits bits = Bits(size) + ((1 << (dropped - 1)) - 1) + (Bits(size) >> dropped & 1);
  Bits code = (bits >> dropped) - ((127 - bias) << Mantissa);
  if constexpr (Exponent < 8) {
    // Adding a number whose last bit is worth the smallest subnormal does the rounding.
    constexpr uint32_t smallest_normal = (128 - bias) << 23,
                       adder = smallest_normal + (dropped << 23);
    code = Bits(size) < smallest_normal ? Bits(size + std::bit_cast<float>(adder)) - adder : code;
  }
  code = x != x ? Bits{} + ((1 << (Exponent + Mantissa)) - 1) : code;
  return code | Bits(x) >> 31 << (Exponent + Mantissa);
}

// Every 8-bit magnitude as a bfloat16: 128 low bytes, then 128 high bytes.
template <Encoding E>
alignas(kLine) constexpr std::array<uint8_t, 256> kBfloat16Table = [] {
  constexpr int mantissa = E == Encoding::kE4M3 ? 3 : 2, bias = E == Encoding::kE4M3 ? 7 : 15;
  std::array<uint8_t, 256> table{};
  for (int code = 0; code < 128; ++code) {
    int exponent = code >> mantissa,
        digits = code % (1 << mantissa) + (exponent ? 1 << mantissa : 0);
    float unit = std::bit_cast<float>((std::max(exponent, 1) - bias - mantissa + 127) << 23);
    uint32_t bits = std::bit_cast<uint32_t>(E == Encoding::kInt8 ? float(code) : digits * unit);
    if (code == 127 && E != Encoding::kInt8) bits = 0x7fc00000;
    table[code] = uint8_t(bits >> 16), table[128 + code] = uint8_t(bits >> 24);
  }
  return table;
}();

// E4M3's bits are moved into a float16, whose exponent has another bias. Callers make up for it.
constexpr float kE4M3Factor = 256;

// One vector of 16 codes, over kE4M3Factor.
INLINE Vec from_e4m3(const char* codes, int part) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Both vectors at once, which the compiler shares between them.
  const Halves both = Halves(_mm256_cvtepi8_epi16(load<__m128i>(codes))) << 7 & 0xbfff;
  return from_halves(Shorts(part ? _mm256_extracti128_si256(__m256i(both), 1)
                                 : _mm256_castsi256_si128(__m256i(both))));
#else
  return from_halves(to_shorts(load<Chars>(codes + part * kLanes)) * 128 & int16_t(~0x4000));
#endif
}

// With `Paired`, a lane holds two 16-bit numbers of neighbouring depths; without, one float.
template <Encoding E, bool Paired>
struct MicroTile {
  static constexpr Encoding kEncoding = E;
  static constexpr int kValueBytes = value_bits(E) / 8, kBytes = microtile_bytes(E);
  static constexpr int kSteps = Paired ? kSide / 2 : kSide;          // vectors down the micro-tile
  static constexpr int kBurst = Paired && kValueBytes == 1 ? 2 : 1;  // steps that `read` gives
  static constexpr int kStepBytes = kBytes / kSteps;
  using Code = std::conditional_t<kValueBytes == 4, uint32_t,
                                  std::conditional_t<kValueBytes == 2, uint16_t, uint8_t>>;
  using Sum = std::conditional_t<E == Encoding::kInt16, Bits, Vec>;
  using Plain = MicroTile<Paired ? Encoding::kBfloat16 : Encoding::kFloat32, Paired>;

  static constexpr int index(int depth, int column) {
    if (!Paired) return depth * kSide + column;
    if (kBurst == 1) return depth / 2 * 32 + column * 2 + depth % 2;
    // Unpacking works within 16 bytes: 8 go to one step and 8 to the next.
    return depth / 4 * 64 + column / 4 * 16 + depth / 2 % 2 * 8 + column % 4 * 2 + depth % 2;
  }

  // For int8, x is already divided by its scale.
  static INLINE Bits encode(Vec x) {
    if constexpr (E == Encoding::kFloat32) return Bits(x);
    if constexpr (E == Encoding::kBfloat16) return to_small_float<8, 7>(x, 0x1.fep127f);
    if constexpr (E == Encoding::kFloat16) return to_small_float<5, 10>(x, 65504);
    if constexpr (E == Encoding::kE4M3) return to_small_float<4, 3>(x, 448);
    if constexpr (E == Encoding::kE5M2) return to_small_float<5, 2>(x, 57344);
    Bits size = Bits((abs(x) < 127 ? abs(x) : splat(127)) + 0x1p23f) & 0x7f;
    // Sign and magnitude lets int8 share the table lookup of FP8.
    return x < 0 ? (Paired ? size | 0x80 : -size) : size;
  }

  static INLINE void read(const char* microtile, int step, int part, Vec (&out)[kBurst]) {
    const char* at = microtile + step * kStepBytes + part * kStepBytes / kParts;
    if constexpr (E == Encoding::kFloat32 || (Paired && kValueBytes == 2)) {
      out[0] = load(at);
    } else if constexpr (Paired) {
#ifdef __AVX512BF16__
      // A table, because shifts would make subnormals, which the dot product takes for zero.
      auto table = [](int i) { return load<__m512i>(&kBfloat16Table<E>[i * kLine]); };
      __m512i codes = load<__m512i>(at), low = _mm512_permutex2var_epi8(table(0), codes, table(1));
      __m512i high = _mm512_permutex2var_epi8(table(2), codes, table(3));
      high |= codes & _mm512_set1_epi8(-128);
      out[0] = Vec(_mm512_unpacklo_epi8(low, high));
      out[1] = Vec(_mm512_unpackhi_epi8(low, high));
#endif
    } else if constexpr (E == Encoding::kBfloat16) {
      out[0] = from_bfloat16(load<Shorts>(at));
    } else if constexpr (E == Encoding::kFloat16) {
      out[0] = from_halves(load<Shorts>(at));
    } else if constexpr (E == Encoding::kE4M3) {
      out[0] = from_e4m3(microtile + step * kStepBytes, part);
    } else if constexpr (E == Encoding::kE5M2) {
      out[0] = from_halves(to_shorts(load<Chars>(at)) * 256);
    } else {
      out[0] = to_floats(widen(load<Chars>(at)));
    }
  }

  // Writes it as `Plain`.
  static INLINE void decode(const char* microtile, char* __restrict to) {
    UNROLLED (int step = 0; step < kSteps; step += kBurst) {
      UNROLLED (int part = 0; part < kParts; ++part) {
        Vec x[kBurst];
        read(microtile, step, part, x);
        UNROLLED (int i = 0; i < kBurst; ++i)
          store(to + ((step + i) * kParts + part) * sizeof(Vec), x[i]);
      }
    }
  }

  static INLINE Bits dot(Vec a, Vec b, Bits sum) { return add_pairs(Bits(a), Bits(b), sum); }

  static INLINE Vec dot(Vec a, Vec b, Vec sum) {
#ifdef __AVX512BF16__
    if constexpr (Paired) return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#elif defined(__AVX2__) && !defined(OCTAVO_EMULATE_AVX512)
    // In place and in order: what the compiler prefers ends in moves and spills.
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#endif
    return fma(a, b, sum);
  }
};

// An encoding and its arithmetic, as values.
struct Format {
  Encoding encoding;
  bool paired;

  // Calls f(MicroTile<...>{}). Plain weights have only the encodings up to float16, and int4 has no
  // such micro-tile.
  template <Encoding Last = Encoding::kInt8, bool Pairs = true, class F>
  INLINE void visit(F&& f) const {
    if constexpr (Last != Encoding::kFloat32) {
      const Encoding codes = encoding == Encoding::kScaledE4M3 ? Encoding::kE4M3 : encoding;
      if (codes != Last) return visit<static_cast<Encoding>(static_cast<int>(Last) - 1), Pairs>(f);
    }
    if constexpr (Pairs && kHasPairs && fits_bfloat16(Last)) {
      if (paired) return f(MicroTile<Last, true>{});
    }
    f(MicroTile<Last, false>{});
  }

  // What the results of `MicroTile::read` must be multiplied by.
  float factor() const {
    const bool e4m3 = encoding == Encoding::kE4M3 || encoding == Encoding::kScaledE4M3;
    return e4m3 && !paired ? kE4M3Factor : 1;
  }

  Format plain() const { return {paired ? Encoding::kBfloat16 : Encoding::kFloat32, paired}; }
};

}  // namespace OCTAVO_ISA
