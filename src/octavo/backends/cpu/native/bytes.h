// Matmuls of bytes by bytes, for integer and E2M1 weights.
//
// Each 32 activations of a row are rounded to int8 under a scale of their own. Their sum with a
// run's codes is an exact integer, and those are scaled and added in order of depth.
//
// A run's header has a 16-bit multiplier for each of the panel's outputs, then its zero point if
// the matrix has them. A weight is (code - zero) * multiplier * unit, with one unit for a whole
// row.
//
// x86's instructions take one side unsigned, so codes have an offset, and sums start from what
// cancels it. A word of codes has four depths, from its low byte up; four-bit codes have the next
// four in the high halves.
#pragma once

#include "codes.h"
#include "dot4.h"
#include "gemv.h"

namespace OCTAVO_ISA {

constexpr int kByteGroup = 2 * kSide;

// Without VNNI or `sdot`, sums have 16 bits, which only four-bit codes stay within.
constexpr bool multiplies_bytes(Encoding codes) {
  return codes == Encoding::kInt8 ? kHasWideDot4 : kHasDot4 && codes != Encoding::kE4M3;
}

// E2M1 is looked up as twice its value.
constexpr int code_offset(Encoding codes) {
  if (codes == Encoding::kInt8) return kSignedDot4 ? 0 : 128;
  return codes == Encoding::kInt4 ? 8 : 12;
}

// An operand of bytes is these, as [row / kRows][group].
struct ByteGroup {
  int8_t codes[kRows][kByteGroup];
  float scales[kRows], sums[kRows];
  uint32_t starts[kRows];  // of each lane's sum

  static ByteGroup* of(const Operand& x, int row, int group) {
    const size_t tile = size_t(row / kRows) * ceil_div(x.width, kByteGroup);
    return reinterpret_cast<ByteGroup*>(x.data) + tile + group;
  }
  const char* data() const { return reinterpret_cast<const char*>(this); }

  // read(offset) gives a vector of the values.
  template <class Read>
  INLINE void fill(int row, int offset, Read read) {
    Vec x[kByteGroup / kLanes], most{}, total{};
    UNROLLED (int i = 0; i < kByteGroup / kLanes; ++i)
      x[i] = read(i * kLanes), most = max(most, abs(x[i]));
    const float largest = max_of(most), inverse = 127 / std::max(largest, 1e-30f);
    UNROLLED (int i = 0; i < kByteGroup / kLanes; ++i) {
      const Vec whole = rounded(x[i] * inverse);
      store(codes[row] + i * kLanes, to_chars(whole));
      total += whole;
    }
    // Lane 0 gets the first two of every four depths, and lane 2 the last two.
    if constexpr (kLanes > 8) total += swapped<kLanes / 2>(total);
    if constexpr (kLanes > 4) total += swapped<4 % kLanes>(total);
    total += swapped<1>(total);
    const float sum = sums[row] = total[0] + total[2];
    scales[row] = largest * (1.0f / 127) + sum * 0;  // NaN if any value is not finite
    const Bits halves = Bits(kRounder - total * float(offset));
    // A wide sum starts from the bits of kRounder, and so ends as a float with no conversion.
    starts[row] = kHasWideDot4 ? std::bit_cast<uint32_t>(kRounder - sum * offset)
                               : (halves[0] & 0xffff) | halves[2] << 16;
  }
};

alignas(kLine) constexpr std::array<int8_t, kLine> kE2M1Bytes = [] {
  std::array<int8_t, kLine> table = kE2M1Table;
  for (int8_t& each : table) each = int8_t(each / 8 + code_offset(Encoding::kE2M1));
  return table;
}();

// Four depths of `kLanes` outputs, with their offset.
template <class C>
INLINE Bits read_bytes(const char* codes, int step) {
  const Bits word = load<Bits>(codes + C::words_at(4 * step));
  if constexpr (C::kBits == 8) return word;
  const Bits nibbles = word >> step % 2 * 4 & 0x0f0f0f0f;
  return C::kEncoding == Encoding::kE2M1 ? look_up(kE2M1Bytes.data(), nibbles) : nibbles;
}

// A run's header for `kLanes` outputs, in the form that scales their sums.
struct RunScales {
  Vec scale, start, zero;
  Bits pairs;

  template <bool Zeros>
  static INLINE RunScales read(const char* header) {
    const Ints multipliers = widen(load<Shorts>(header));
    const Vec scale = to_floats(multipliers);
    const Vec zero = Zeros ? -to_floats(widen(load<Shorts>(header + kPanel * 2))) * scale : Vec{};
    return {scale, scale * -kRounder, zero, Bits(multipliers) << 16 | (Bits(multipliers) & 0xffff)};
  }

  // Adds a group's integer sums for one row to its floats.
  template <bool Zeros>
  INLINE Vec add(Bits sums, const ByteGroup& x, int row, Vec to) const {
    Vec y =
        kHasWideDot4 ? fma(Vec(sums), scale, start) : to_floats(Ints(multiply_pairs(sums, pairs)));
    if constexpr (Zeros) y = fma(zero, splat(x.sums[row]), y);
    return fma(y, splat(x.scales[row]), to);
  }
};

INLINE char* panel_units(const Matrix& w, char* panel) {
  return panel + w.panel_bytes() - kPanel * 4;
}

void fill_bytes(const Matrix& w, Place place, QuantizedRows row);
void add_byte_row(const Matrix& w, Place place, float* to);

Kernel choose_byte_kernel(const Matrix& w, int rows, int all);
GemvKernel choose_byte_gemv(const Matrix& w, int rows);

// Widens codes to bytes: with the offset that they had, or on AMX as its tiles take them.
void unpack_bytes(const Matrix& w, const char* slice, int depth, char* to);

// For a whole tile of rows, with the same results.
Kernel amx_byte_kernel(const Matrix& w);

}  // namespace OCTAVO_ISA
