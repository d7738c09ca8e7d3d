// The AVX-512 and AMX instructions that the kernels use, written after Intel's pseudocode, so that
// `make test-avx512` checks those kernels on a processor that has only AVX2.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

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
inline Shorts maddubs(Bytes a, Bytes b) {
  return lanes<Shorts>([&](int i) {
    const int sum = a[2 * i] * int8_t(b[2 * i]) + a[2 * i + 1] * int8_t(b[2 * i + 1]);
    return int16_t(sum < -32768 ? -32768 : sum > 32767 ? 32767 : sum);
  });
}
inline Ints dpbusd(Ints sum, Bytes a, Bytes b) {
  for (int i = 0; i < 64; ++i) sum[i / 4] += a[i] * int8_t(b[i]);
  return sum;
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
inline Shorts both_to_bfloat16(Floats high, Floats low) {
  return lanes<Shorts>([&](int i) { return int16_t(to_bfloat16(i < 16 ? low : high)[i % 16]); });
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

inline thread_local Shorts tiles[8][16];
inline thread_local uint8_t tile_rows[16];
inline thread_local uint16_t tile_bytes[16];

}  // namespace emulated

template <int T, bool Once = false>
void load_tile(const void* from, size_t pitch) {
  if (!emulated::tile_rows[T]) __builtin_trap();
  for (int row = 0; row < emulated::tile_rows[T]; ++row)
    std::memcpy(&emulated::tiles[T][row], static_cast<const char*>(from) + row * pitch,
                emulated::tile_bytes[T]);
}
template <int T>
void store_tile(void* to, size_t pitch) {
  for (int row = 0; row < emulated::tile_rows[T]; ++row)
    std::memcpy(static_cast<char*>(to) + row * pitch, &emulated::tiles[T][row], 64);
}
template <int Sums, int Left, int Right>
void multiply_tiles() {
  using namespace emulated;
  for (int row = 0; row < tile_rows[Sums]; ++row) {
    tiles[Sums][row] = Shorts(lanes<Floats>([&](int column) {
      float halves[2] = {};
      for (int i = 0; i < 32; ++i)
        halves[i % 2] = std::fma(bfloat16(tiles[Left][row][i]),
                                 bfloat16(tiles[Right][i / 2][2 * column + i % 2]), halves[i % 2]);
      return flushed(Floats(tiles[Sums][row])[column] + (halves[0] + halves[1]));
    }));
  }
}
template <int Sums, int Left, int Right>
void multiply_byte_tiles() {
  using namespace emulated;
  for (int row = 0; row < tile_rows[Sums]; ++row) {
    tiles[Sums][row] = Shorts(lanes<Ints>([&](int column) {
      int sum = Ints(tiles[Sums][row])[column];
      for (int i = 0; i < tile_bytes[Left]; ++i)
        sum += int8_t(Bytes(tiles[Left][row])[i]) *
               int8_t(Bytes(tiles[Right][i / 4])[4 * column + i % 4]);
      return sum;
    }));
  }
}
inline void clear_sums() { std::memset(emulated::tiles, 0, 4 * sizeof emulated::tiles[0]); }
inline void configure_tiles(const void* config) {
  std::memset(emulated::tiles, 0, sizeof emulated::tiles);
  std::memcpy(emulated::tile_bytes, static_cast<const char*>(config) + 16, 32);
  std::memcpy(emulated::tile_rows, static_cast<const char*>(config) + 48, 16);
}
inline void release_tiles() { std::memset(emulated::tile_rows, 0, 16); }

#define __AVX512F__ 1
#define OCTAVO_EMULATE_AVX512
#ifdef OCTAVO_EMULATE_VNNI
#define __AVX512VNNI__ 1  // only now, or the header above would want the real ones
#endif
#ifdef OCTAVO_EMULATE_AMX
#define __AMX_BF16__ 1
#endif
#define AS(type, x) emulated::type(x)
#define CONVERT(from, to, x) \
  __builtin_convertvector((emulated::Vector<from, 16>)(x), emulated::Vector<to, 16>)

#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_max_ps emulated::max
#define _mm512_scalef_ps emulated::scalef
#define _mm512_cvtps_epi32 emulated::nearest
#define _mm512_cvtneps_pbh emulated::to_bfloat16
#define _mm512_cvtne2ps_pbh emulated::both_to_bfloat16
#define _mm512_cmp_ps_mask(a, b, how) emulated::at_least(a, b)
#define _mm512_reduce_ps(x, how) emulated::fraction(x)
#define _mm512_cvtph_ps(x) emulated::from_halves((emulated::Vector<uint16_t, 16>)(x))
#define _mm512_cvtepi8_epi32(x) CONVERT(int8_t, int32_t, x)
#define _mm512_cvtepi16_epi32(x) CONVERT(int16_t, int32_t, x)
#define _mm512_cvtepi32_epi16(x) CONVERT(int32_t, int16_t, x)
#define _mm512_cvtepi32_epi8(x) CONVERT(int32_t, int8_t, x)
#define _mm512_set1_epi8(x) __m512i(emulated::Bytes{} + uint8_t(x))
#define _mm512_mulhrs_epi16(a, b) emulated::mulhrs(AS(Shorts, a), AS(Shorts, b))
#define _mm512_madd_epi16(a, b) emulated::madd(AS(Shorts, a), AS(Shorts, b))
#define _mm512_maddubs_epi16(a, b) emulated::maddubs(AS(Bytes, a), AS(Bytes, b))
#define _mm512_dpbusd_epi32(sum, a, b) emulated::dpbusd(AS(Ints, sum), AS(Bytes, a), AS(Bytes, b))
#define _mm512_dpbf16_ps(sum, a, b) emulated::dpbf16(sum, AS(Shorts, a), AS(Shorts, b))
#define _mm512_shuffle_epi8(a, b) emulated::shuffle(AS(Bytes, a), AS(Bytes, b))
#define _mm512_unpacklo_epi8(a, b) emulated::interleave(AS(Bytes, a), AS(Bytes, b), 0)
#define _mm512_unpackhi_epi8(a, b) emulated::interleave(AS(Bytes, a), AS(Bytes, b), 8)
#define _mm512_permutex2var_epi8(low, index, high) \
  __m512i(emulated::lookup(AS(Bytes, low), AS(Bytes, index), AS(Bytes, high)))
