// AMX multiplies tiles of 16 rows by 32 bfloat16. Two micro-tiles, one after the other along the
// depth, are its right side as they are. Each result depends only on its row and its column.
#pragma once

#include "simd.h"

namespace OCTAVO_ISA {

constexpr int kTileBytes = 16 * kLine;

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

#else

struct Tiles {
  void shape(int, int = 0) {}
};

#endif

}  // namespace OCTAVO_ISA
