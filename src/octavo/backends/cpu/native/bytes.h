// Matmuls of bytes by bytes, for integer and E2M1 weights.
//
// Each 32 activations of a row are rounded to int8 under a scale of their own. Their sum with a
// run's codes is an exact integer, and those are scaled and added in order of depth.
//
// The instructions take one side unsigned, so codes have an offset, and sums start from what
// cancels it. A word of codes has four depths, from its low byte up; four-bit codes have the next
// four in the high halves.
#pragma once

#include "slice.h"

namespace OCTAVO_ISA {

constexpr int kByteGroup = 2 * kSide;

// Without VNNI, sums have 16 bits, which only four-bit codes stay within.
constexpr bool multiplies_bytes(Encoding codes) {
  return codes == Encoding::kInt8 ? kHasWideQuads : kHasQuads && codes != Encoding::kE4M3;
}

// E2M1 is looked up as twice its value.
constexpr int code_offset(Encoding codes) {
  return codes == Encoding::kInt8 ? 128 : codes == Encoding::kInt4 ? 8 : 12;
}

// An operand of bytes is these, as [row / kRows][group][row % kRows].
struct ByteGroup {
  int8_t codes[kByteGroup];
  float scale, sum;
  uint32_t start;  // of each lane's sum

  static ByteGroup* of(const Operand& x, int row, int group) {
    const size_t tile = size_t(row / kRows) * ceil_div(x.width, kByteGroup) + group;
    return reinterpret_cast<ByteGroup*>(x.data) + tile * kRows + row % kRows;
  }
  const char* data() const { return reinterpret_cast<const char*>(this); }

  // read(offset) gives a vector of the values.
  template <class Read>
  INLINE void fill(int offset, Read read) {
    Vec x[kByteGroup / kLanes], most{}, sums{};
    UNROLLED (int i = 0; i < kByteGroup / kLanes; ++i)
      x[i] = read(i * kLanes), most = max(most, abs(x[i]));
    const float largest = max_of(most), inverse = largest > 1e-30f ? 127 / largest : 0;
    UNROLLED (int i = 0; i < kByteGroup / kLanes; ++i) {
      const Vec whole = rounded(x[i] * inverse);
      store(codes + i * kLanes, to_chars(whole));
      sums += whole;
    }
    // Of the first two of every four depths, and of the last two.
    if constexpr (kLanes > 8) sums += swapped<kLanes / 2>(sums);
    if constexpr (kLanes > 4) sums += swapped<4 % kLanes>(sums);
    sums += swapped<1>(sums);
    sum = sums[0] + sums[2];
    scale = largest * (1.0f / 127) + sum * 0;  // NaN if any value is not finite
    const Bits halves = Bits(kRounder - sums * float(offset));
    // A wide sum starts as the bits of kRounder, and so ends as a float with no conversion.
    start = kHasWideQuads ? std::bit_cast<uint32_t>(kRounder - sum * offset)
                          : (halves[0] & 0xffff) | halves[2] << 16;
  }
};

Kernel byte_kernel(const Matrix& w, int rows);

}  // namespace OCTAVO_ISA
