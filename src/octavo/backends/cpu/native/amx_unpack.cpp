// Quantized weights become bfloat16 for AMX. Its int8 tiles are slower: their sums would have to be
// stored and scaled after every run.
#include "amx_matmul.h"

#ifdef __AMX_BF16__

#include "codes.h"
#include <cstdlib>

namespace OCTAVO_ISA {
static int env(const char* n, int d) { auto* v = getenv(n); return v ? atoi(v) : d; }
int T0 = env("T0", 8), T1 = env("T1", 16), T2 = env("T2", 16), T3 = env("T3", 1100), T4 = env("T4", 1);
namespace {

typedef _Float16 Floats16 __attribute__((vector_size(kLine)));
typedef int16_t Ints16 __attribute__((vector_size(kLine)));

// Four-bit codes, twice over, so that the bit above a code does not matter.
template <Encoding E>
alignas(kLine) constexpr std::array<_Float16, 32> kFloat16Table = [] {
  std::array<_Float16, 32> table{};
  for (int i = 0; i < 32; ++i) {
    const float value = E == Encoding::kE2M1 ? kE2M1Table[i] / 16.0f : float((i + 8) % 16 - 8);
    table[i] = _Float16(value * amx_code_factor(E));
  }
  return table;
}();

INLINE Floats16 to_floats16(Ints16 x) { return Floats16(_mm512_cvtepi16_ph(__m512i(x))); }
INLINE Ints16 permute(Ints16 x, Ints16 index) {
  return Ints16(_mm512_permutexvar_epi16(__m512i(index), __m512i(x)));
}

// A header's numbers for half of the panel, each for both of a pair.
INLINE Floats16 read_header(const char* from, int half, float factor) {
  const Ints16 index = Ints16((lane_numbers() + half * kSide) * 0x10001);
  return to_floats16(permute(load<Ints16>(from), index)) * _Float16(factor);
}

// The codes that are `shift` bits up in each half of a word.
template <class C>
INLINE Floats16 read_codes(Ints16 word, int shift) {
  if constexpr (C::kBits == 4)
    return Floats16(permute(load<Ints16>(kFloat16Table<C::kEncoding>.data()), word >> shift));
  const Ints16 top = shift ? word & int16_t(0xff00) : word << 8;
  return C::kFloat ? Floats16(top >> 1 & int16_t(0xbfff)) : to_floats16(top);
}

// Rounds three bits away, and widens the exponent. Zero becomes 2^-30 of the largest number.
INLINE Bits to_bfloat16(Floats16 x) {
  return (multiply_high(Bits(x), Bits{} + 0x10001000) & 0x8fff8fff) | 0x40004000;
}

template <class C>
void unpack_step(const Matrix& w, const char* panel, int step, char* __restrict to) {
  constexpr int kHeaderBytes = kPanel * (2 + 2 * C::kZeros);
  const int run = w.run, depth = ceil_div(w.width, kSide);
  Floats16 scales[2], zeros[2];
  UNROLLED (int i = 0; i < 2; ++i) {
    const unsigned microtile = 2 * step + i;
    if (i && int(microtile) == depth) return (void)std::memset(to, 0, kTileBytes);
    const size_t runs = (microtile >> std::countr_zero(unsigned(run))) + 1;
    const char* codes = panel + runs * kHeaderBytes + size_t(microtile) * C::kPairBytes;
    if (!i || run == 1) {
      const char* header = codes - (microtile & (run - 1)) * C::kPairBytes - kHeaderBytes;
      UNROLLED (int half = 0; half < 2; ++half) {
        scales[half] = read_header(header, half, amx_multiplier_factor(C::kEncoding));
        if constexpr (C::kZeros)
          zeros[half] = read_header(header + kLine, half, amx_code_factor(C::kEncoding));
      }
    }
    UNROLLED (int at = 0; at < kSide; at += 2) {
      UNROLLED (int half = 0; half < 2; ++half, to += kLine) {
        const Ints16 word = load<Ints16>(codes + C::words_at(at) + half * kLine);
        Floats16 value = read_codes<C>(word, C::shift(at));
        if constexpr (C::kZeros) value -= zeros[half];
        store(to, to_bfloat16(value * scales[half]));
      }
    }
  }
}

}  // namespace

Unpack amx_unpacker(const Matrix& w) {
  Unpack unpack = nullptr;
  visit_codes(w, [&]<class C>(C) { unpack = unpack_step<C>; });
  return unpack;
}

}  // namespace OCTAVO_ISA

#endif
