// AMX multiplies tiles of 16 rows by 32 bfloat16. Two micro-tiles, one after the other along the
// depth, are its right side as they are. Each result depends only on its row and its column.
#pragma once

#include "simd.h"

namespace OCTAVO_ISA {

constexpr int kTileBytes = 16 * kLine;

// Whole tiles on the right side, with the bytes to the next along the depth and across.
struct RightTiles {
  const char* first;
  ptrdiff_t down, across;
};

#ifdef __AMX_BF16__

// Not the intrinsics, which do not tell GCC that they touch memory. Tests emulate these.
#ifndef OCTAVO_EMULATE_AVX512
template <int T, bool Once = false>
INLINE void load_tile(const void* from, size_t pitch) {
  if (Once)
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(from), "r"(pitch), "n"(T) : "memory");
  else
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(pitch), "n"(T) : "memory");
}
template <int T>
INLINE void store_tile(void* to, size_t pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(pitch), "n"(T) : "memory");
}
template <int Sums, int Left, int Right>
INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Sums), "n"(Left), "n"(Right));
}
template <int Sums, int Left, int Right>
INLINE void multiply_byte_tiles() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Sums), "n"(Left), "n"(Right));
}
INLINE void clear_sums() {
  asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
}
INLINE void configure_tiles(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}
INLINE void release_tiles() { asm volatile("tilerelease"); }
#endif

// Tiles 0 to 3 hold sums, 4 and 5 left sides, and 6 and 7 right sides. Their shapes are set for
// each task, since another library may have used the thread meanwhile.
class Tiles {
 public:
  Tiles() = default;
  Tiles(const Tiles&) = delete;
  ~Tiles() {
    if (rows_) release_tiles();
  }

  // Rows are those of the sums and the left sides. The depth may not change.
  INLINE void shape(int rows, int depth_bytes = kLine) {
    if (rows != rows_) configure(rows_ = rows, depth_bytes);
  }

 private:
  static NOINLINE void configure(int rows, int depth_bytes) {
    struct alignas(kLine) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < 8; ++tile) {
      config.bytes[tile] = uint16_t(tile / 2 == 2 ? depth_bytes : kLine);
      config.rows[tile] = uint8_t(tile < 6 ? rows : depth_bytes / 4);
    }
    configure_tiles(&config);
  }

  int rows_ = 0;
};

// One tile of rows by so many `columns` of tiles. Calls read(tile) before it reads one of those.
template <class Read = void (*)(const char*)>
INLINE void multiply_across(
    const char* left, int steps, RightTiles right, int columns, float* out, size_t stride,
    Read read = [](const char*) {}) {
  const ptrdiff_t pitch = right.across;
  for (; columns > 0; columns -= 4, right.first += 4 * pitch, out += 4 * 16) {
    clear_sums();
    const char* b = right.first;
    for (int step = 0; step < steps; ++step, b += right.down) {
      for (int i = 0; i < std::min(columns, 4); ++i) read(b + i * pitch);
      load_tile<4>(left + step * kTileBytes, kLine);
      load_tile<6>(b, kLine), multiply_tiles<0, 4, 6>();
      if (columns > 1) load_tile<7>(b + pitch, kLine), multiply_tiles<1, 4, 7>();
      if (columns > 2) load_tile<6>(b + 2 * pitch, kLine), multiply_tiles<2, 4, 6>();
      if (columns > 3) load_tile<7>(b + 3 * pitch, kLine), multiply_tiles<3, 4, 7>();
    }
    store_tile<0>(out, stride * 4);
    if (columns > 1) store_tile<1>(out + 16, stride * 4);
    if (columns > 2) store_tile<2>(out + 32, stride * 4);
    if (columns > 3) store_tile<3>(out + 48, stride * 4);
  }
}

#else

struct Tiles {
  void shape(int, int = 0) {}
};

#endif

}  // namespace OCTAVO_ISA
