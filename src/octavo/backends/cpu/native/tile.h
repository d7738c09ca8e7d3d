// The one inner loop, of dense matmuls and of both matmuls in attention.
//
// Each result is one lane of one accumulator, summed in order of depth. Its bits therefore do not
// depend on the tile's shape, on its neighbours, or on the thread that ran it.
#pragma once

#include "microtile.h"

namespace OCTAVO_ISA {

// Activations in float32, a row for each token. Rows are padded with zeros to `stride`.
struct Rows {
  float* data;
  int capacity, width, stride;

  float* row(int index) const { return data + size_t(index) * stride; }
  void clear_padding(int index) const { std::fill(row(index) + width, row(index) + stride, 0.0f); }
};

// The left side of a matmul, as [row / kRows][chunk][row % kRows][depth in the chunk], so that a
// tile finds its rows at fixed offsets. A chunk is 16 of depth, or 32 for AMX. In fixed point
// the integers are followed by their units, as [slice][row]. Bytes have a layout of their own.
struct Operand {
  char* data;
  int capacity, width;
  Encoding type;  // float32, bfloat16, int16 or int8

  bool paired() const { return type != Encoding::kFloat32; }
  bool floating() const { return type <= Encoding::kBfloat16; }
  bool on_amx() const { return kHasAmx && type == Encoding::kBfloat16; }
  unsigned chunk_bytes() const { return on_amx() || !paired() ? kLine : kLine / 2; }
  unsigned chunks() const { return (width + (kSide << on_amx()) - 1) >> (4 + on_amx()); }
  size_t bytes() const { return size_t(round_up(capacity, kRows)) * chunks() * chunk_bytes(); }

  // Enough for any type.
  static size_t room(int rows, int width) {
    return Operand{nullptr, rows, width, Encoding::kFloat32}.bytes();
  }

  INLINE char* at(unsigned row, unsigned depth) const {
    const unsigned bits = 4 + on_amx();
    const size_t chunk = size_t(row / kRows) * chunks() + (depth >> bits);
    const size_t index = (chunk * kRows + row % kRows) << bits | (depth & ((1 << bits) - 1));
    return data + (index << (paired() ? 1 : 2));
  }

  float* units(int slice) const {
    return reinterpret_cast<float*>(data + bytes()) + size_t(slice) * capacity;
  }

  INLINE Vec get(const char* from) const {
    return kHasPairs && paired() ? from_bfloat16(load<Shorts>(from)) : load(from);
  }

  INLINE void put(char* to, Vec x) const {
#ifdef __AVX512BF16__
    if (paired()) return store(to, _mm512_cvtneps_pbh(x));
#endif
    store(to, x);
  }

  // Zeroes the half of a chunk that a row may leave unwritten, in memory that was used before.
  INLINE void clear_padding(int row) const {
    const int end = round_up(width, kSide);
    if (on_amx() && end % (2 * kSide)) store(at(row, end), Shorts{});
  }

  void copy(int row, const Operand& x, int from) const {
    const size_t pitch = kRows * chunk_bytes();
    for (size_t i = 0; i < chunks() * pitch; i += pitch)
      for (unsigned j = 0; j < chunk_bytes(); j += kLine / 2)
        std::memcpy(at(row, 0) + i + j, x.at(from, 0) + i + j, kLine / 2);
  }

  // Writes `count` values from any depth. `from` must be readable to the end of its last vector.
  void write(int row, int depth, const float* from, int count) const {
    for (int i = 0; i < count; i += kLanes) {
      if (depth % kLanes == 0 && i + kLanes <= count) {
        put(at(row, depth + i), load(from + i));
        continue;
      }
      char values[sizeof(Vec)];
      put(values, load(from + i));
      for (int j = 0, size = paired() ? 2 : 4; j < std::min(kLanes, count - i); ++j)
        std::memcpy(at(row, depth + i + j), values + j * size, size);
    }
  }
};

// How many micro-tiles side by side a tile of so many rows takes.
constexpr int tile_width(int rows) {
  int fit = kAccumulators / (rows * kParts);
  return fit >= 4 && rows <= 4 ? 4 : fit >= 2 ? 2 : 1;
}

template <class S, int R, int C>
struct Tile {
  static constexpr int kVectors = C * kParts;
  static constexpr int kOperandBytes = kRows * S::kSteps * 4;
  typename S::Sum sums[R][kVectors];

  INLINE void clear() {
    UNROLLED (int r = 0; r < R; ++r)
      UNROLLED (int v = 0; v < kVectors; ++v) sums[r][v] = typename S::Sum{};
  }

  INLINE void assign(const Tile& other) {
    UNROLLED (int r = 0; r < R; ++r)
      UNROLLED (int v = 0; v < kVectors; ++v) sums[r][v] = other.sums[r][v];
  }

  INLINE void resume(const float* from, int stride) {
    UNROLLED (int r = 0; r < R; ++r)
      UNROLLED (int v = 0; v < kVectors; ++v) sums[r][v] = load(from + r * stride + v * kLanes);
  }

  INLINE void save(float* to, int stride) const {
    UNROLLED (int r = 0; r < R; ++r)
      UNROLLED (int v = 0; v < kVectors; ++v) store(to + r * stride + v * kLanes, sums[r][v]);
  }

  // Adds 16 of depth: the operand's at `a` times the micro-tiles at b[c] + offset, whose steps lie
  // `Pitch` apart. Calls fetch(bytes) as it reads so many, since prefetches in bursts stall.
  template <int Pitch = 1, class Fetch>
  INLINE void add(const char* a, const char* const* b, size_t offset, Fetch&& fetch) {
    constexpr int kBytes = C * S::kBurst * S::kStepBytes;
    constexpr bool kRoomy = kAccumulators >= 24 && S::kBytes >= kSide * kSide;
    // Where a step is one line, four share a call of `fetch`, which costs as much as a step.
    constexpr int kShared = kRoomy && kBytes == kLine ? 4 : ceil_div(kLine, kBytes);
    // With 16 registers, a longer body of floats gets its accumulators spilled.
    constexpr int kUnrolled = kRoomy                             ? std::max(kShared, 2)
                              : S::kEncoding == Encoding::kInt16 ? 8
                                                                 : kShared;
    _Pragma("GCC unroll 1") for (int step = 0; step < S::kSteps; step += kUnrolled * S::kBurst) {
      UNROLLED (int i = 0; i < kUnrolled; ++i) {
        if (i % kShared == 0) fetch(kShared * kBytes);
        add_step<Pitch>(a, b, offset, step + i * S::kBurst);
      }
    }
  }

 private:
  template <int Pitch>
  INLINE void add_step(const char*& a, const char* const* b, size_t offset, ptrdiff_t step) {
    // With few registers, one micro-tile's vectors are held at a time.
    constexpr int kHeld = kAccumulators < 24 ? kParts : kVectors;
    UNROLLED (int first = 0; first < kVectors; first += kHeld) {
      Vec right[kHeld][S::kBurst];
      UNROLLED (int v = first; v < first + kHeld; ++v)
        S::read(b[v / kParts] + offset, step * Pitch, v % kParts, right[v - first]);
      UNROLLED (int i = 0; i < S::kBurst; ++i)
        UNROLLED (int r = 0; r < R; ++r) {
          Vec left = Vec(Bits{} + load<uint32_t>(a + (r * S::kSteps + step + i) * 4));
          UNROLLED (int v = first; v < first + kHeld; ++v)
            sums[r][v] = S::dot(left, right[v - first][i], sums[r][v]);
        }
      if constexpr (kHeld < kVectors) asm("" : "+r"(a));  // so that `left` is loaded again
    }
  }
};

// Calls f with a row count from 1 to Most as a constant.
template <int Most, class F>
INLINE void with_rows(int rows, F&& f) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, f);
  }
  f(std::integral_constant<int, Most>{});
}

}  // namespace OCTAVO_ISA
