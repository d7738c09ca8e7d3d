// A run of a quantized panel: a header, then its codes.
//
// The header has a scale for each of the panel's outputs, then a 16-bit zero point for each if the
// matrix has them. In fixed point an integer format's scale is a 16-bit multiplier, and its zero
// point is already multiplied.
//
// Integer and E2M1 codes are words as [depth][output]. Each half of a word holds every other depth,
// from its top bits down, so that a shift and a mask make a pair of 16-bit numbers. E4M3 codes are
// bytes as [depth][output], and their scales include kE4M3Factor.
#pragma once

#include "matrix.h"

namespace OCTAVO_ISA {

// Sixteen times each E2M1 number, repeated to fill a line.
alignas(kLine) constexpr std::array<int8_t, kLine> kE2M1Table = [] {
  constexpr int sizes[] = {0, 8, 16, 24, 32, 48, 64, 96};
  std::array<int8_t, kLine> table{};
  for (int i = 0; i < kLine; ++i) table[i] = int8_t(i & 8 ? -sizes[i % 8] : sizes[i % 8]);
  return table;
}();

// Reads `kLanes` outputs of a run.
template <Encoding E, bool Zeros>
struct Codes {
  static constexpr Encoding kEncoding = E;
  static constexpr bool kFloat = E == Encoding::kE4M3, kZeros = Zeros;
  static constexpr int kBits = value_bits(E), kPairBytes = 2 * microtile_bytes(E);

  // Where an integer code is: the byte at which its depth's words start, and its lowest bit.
  static constexpr int words_at(int depth) { return depth / (32 / kBits) * kPanel * 4; }
  static constexpr int shift(int depth) {
    return depth % 2 * 16 + 16 - kBits * (1 + depth % (32 / kBits) / 2);
  }

  // Of the codes in the top bits, unless they are E4M3.
  static INLINE Vec value(Bits top) {
    if constexpr (E == Encoding::kE2M1)
      return to_floats(Ints(look_up(kE2M1Table.data(), top >> 28 << 24))) * 0x1p-28f;
    return to_floats(Ints(top) >> (32 - kBits));
  }

  static INLINE Vec code(const char* microtiles, int depth, int column) {
    if constexpr (kFloat)
      return from_e4m3(microtiles + depth * kPanel + column / kSide * kSide,
                       column % kSide / kLanes);
    const Bits word = load<Bits>(microtiles + words_at(depth) + column * 4);
    return value(word << (32 - kBits - shift(depth)));
  }

  // As float32, exactly.
  struct Exact {
    Vec scale, zero;

    INLINE void start(const char* header, int column) {
      scale = load(header + column * 4);
      if constexpr (Zeros) zero = to_floats(widen(load<Shorts>(header + kPanel * 4 + column * 2)));
    }
    INLINE Vec read(const char* microtiles, int depth, int column) const {
      return (Zeros ? code(microtiles, depth, column) - zero : code(microtiles, depth, column)) *
             scale;
    }
  };

  // As pairs in fixed point.
  struct Fixed {
    Bits scale, zero;

    INLINE void start(const char* header, int column) {
      auto twice = [](const char* at) {
        const Bits x = Bits(widen(load<Shorts>(at)));
        return x << 16 | (x & 0xffff);
      };
      scale = kFloat ? load<Bits>(header + column * 4) : twice(header + column * 2);
      if constexpr (Zeros) zero = twice(header + (kPanel + column) * 2);
    }
    INLINE Vec read(const char* microtiles, int step, int column) const {
      if constexpr (kFloat) {
        auto whole = [&](int depth) {
          return Bits(fma(code(microtiles, depth, column), Vec(scale), splat(kRounder)));
        };
        return Vec((whole(2 * step) & 0xffff) | whole(2 * step + 1) << 16);
      }
      constexpr uint32_t top = (0xffff << (16 - kBits) & 0xffff) * 0x10001u;
      const Bits word = load<Bits>(microtiles + words_at(2 * step) + column * 4);
      if constexpr (E == Encoding::kE2M1) {
        const int at = shift(2 * step);
        const Bits high = (at < 8 ? word << (8 - at) : word >> (at - 8)) & 0x0f000f00;
        return Vec(multiply_high(look_up(kE2M1Table.data(), high), scale));
      }
      const Bits pair = multiply_high(word << (16 - kBits - shift(2 * step)) & top, scale);
      return Vec(Zeros ? Bits(Halves(pair) - Halves(zero)) : pair);
    }
  };
};

// Calls f(Codes<...>{}).
template <class F>
INLINE void visit_codes(const Matrix& w, F&& f) {
  auto with_zeros = [&]<Encoding E>() {
    w.zero_points ? f(Codes<E, true>{}) : f(Codes<E, false>{});
  };
  if (w.format.encoding == Encoding::kInt4)
    return with_zeros.template operator()<Encoding::kInt4>();
  if (w.format.encoding == Encoding::kInt8)
    return with_zeros.template operator()<Encoding::kInt8>();
  if (w.format.encoding == Encoding::kE2M1) return f(Codes<Encoding::kE2M1, false>{});
  f(Codes<Encoding::kE4M3, false>{});
}

// Writes a quantized slice in the form that many rows multiply fastest.
void unpack(const Matrix& w, const char* slice, int depth, char* to);

}  // namespace OCTAVO_ISA
