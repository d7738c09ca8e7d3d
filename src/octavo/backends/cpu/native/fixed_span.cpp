// No sum is longer than 512 products of 16 bits by 8, so none overflows, and all are exact.
#include "fixed_span.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kPairsPitch = kRows * kSide * 2;  // between an int16 operand's chunks

// Rounds some chunks of a row, and returns what 1 is worth, which is NaN if a value is.
// read(chunk, offset) gives a vector of them.
template <class Read>
INLINE float round_row(int chunks, char* to, Read read) {
  constexpr float kLargest = 32700;
  Ints sizes{};  // as integers, NaN is the largest
  for (int chunk = 0; chunk < chunks; ++chunk)
    UNROLLED (int at = 0; at < kSide; at += kLanes) {
      const Ints size = Ints(abs(read(chunk, at)));
      sizes = size > sizes ? size : sizes;
    }
  const float largest = max_of(Vec(sizes)) + sum_of(Vec(sizes) * 0);
  const float inverse = largest > 1e-33f ? kLargest / largest : 0;
  for (int chunk = 0; chunk < chunks; ++chunk, to += kPairsPitch)
    UNROLLED (int at = 0; at < kSide; at += kLanes)
      store(to + 2 * at, to_fixed(read(chunk, at) * inverse));
  return largest * (1 / kLargest);
}

// `codes` are those of a leaf.
INLINE Vec scales_of(const Side& side, const char* codes, int group, int token) {
  const int at = side.scales_at - side.codes_at + group * kScalesBytes + token * 2;
  return from_bfloat16(load<Shorts>(codes + at));
}

template <int R>
constexpr int kWidth = std::min(tile_width(R), 2);  // a group's micro-tiles

template <class S, int R>
NOINLINE void score_groups(const Side side, const SpanMatmul& p) {
  Fetcher fetcher = p.fetcher;
  for (int leaf = 0; leaf < p.count; leaf += kWidth<R>) {
    for (int group = 0, microtile = 0; group < side.groups; ++group) {
      Tile<S, R, kWidth<R>> tile;
      tile.clear();
      for (const int end = side.group_end(group); microtile < end; ++microtile) {
        if constexpr (R == kRows) fetcher(kLine);
        tile.add(p.operand + microtile * kPairsPitch, p.leaves + leaf, microtile * S::kBytes,
                 pace<R>(fetcher));
      }
      float* out = p.out + leaf * kSide;
      const int stride = p.stride;
      UNROLLED (int v = 0; v < tile.kVectors; ++v) {
        const Vec scales = scales_of(side, p.leaves[leaf + v / kParts], group, v % kParts * kLanes);
        UNROLLED (int r = 0; r < R; ++r) {
          float* to = out + r * stride + v * kLanes;
          store(to, fma(to_floats(Ints(tile.sums[r][v])), scales, group ? load(to) : Vec{}));
        }
      }
    }
  }
  p.fetcher = fetcher;
}

// The micro-tiles from `first` to `end`, which share their scales.
template <class S, int R>
NOINLINE void weigh_group(const char* weights, const float* units, int first, int end,
                          const SpanMatmul& p) {
  constexpr int C = kWidth<R>;
  Fetcher fetcher = p.fetcher;
  for (int microtile = first; microtile < end; microtile += C) {
    const int apart = (microtile + 1 < end) * S::kBytes;
    Tile<S, R, C> tile;
    tile.clear();
    for (int leaf = 0; leaf < p.count; ++leaf) {
      const char* const microtiles[2] = {p.leaves[leaf], p.leaves[leaf] + apart};
      if constexpr (R == kRows) fetcher(kLine);
      tile.add(weights + leaf * kPairsPitch, microtiles, microtile * S::kBytes, pace<R>(fetcher));
    }
    UNROLLED (int r = 0; r < R; ++r)
      UNROLLED (int v = 0; v < tile.kVectors; ++v)
        store(p.out + r * p.stride + microtile * kSide + v * kLanes,
              to_floats(Ints(tile.sums[r][v])) * units[r]);
  }
  p.fetcher = fetcher;
}

// Calls f(FixedTile, the rows as a constant).
template <class F>
INLINE void visit_fixed(const Side& side, int rows, F&& f) {
  if constexpr (kFixedSpans) {
    with_rows<kRows>(rows, [&](auto r) {
      side.format.encoding == Encoding::kInt8 ? f(FixedTile<Encoding::kInt8>{}, r)
                                              : f(FixedTile<Encoding::kInt4>{}, r);
    });
  }
}

}  // namespace

float put_query(const float* x, Operand out, int row) {
  return round_row(out.chunks(), out.at(row, 0),
                   [x](int chunk, int at) { return load(x + chunk * kSide + at); });
}

void fixed_score(const Side& keys, int rows, const SpanMatmul& matmul) {
  visit_fixed(keys, rows, [&]<class S>(S, auto r) { score_groups<S, r()>(keys, matmul); });
}

void fixed_weigh(const Side& values, int rows, const SpanMatmul& matmul) {
  alignas(kLine) float scales[kSpan], units[kRows];
  alignas(kLine) char weights[kSpanLeaves * kPairsPitch];
  const int count = matmul.count;
  for (int group = 0; group < values.groups; ++group) {
    for (int leaf = 0; leaf < count; ++leaf)
      UNROLLED (int at = 0; at < kSide; at += kLanes)
        store(scales + leaf * kSide + at, scales_of(values, matmul.leaves[leaf], group, at));
    for (int r = 0; r < rows; ++r) {
      const float* row = reinterpret_cast<const float*>(matmul.operand) + r * kSide;
      units[r] = round_row(count, weights + r * kSide * 2, [&](int leaf, int at) {
        return load(row + leaf * kRows * kSide + at) * load(scales + leaf * kSide + at);
      });
    }
    visit_fixed(values, rows, [&]<class S>(S, auto r) {
      weigh_group<S, r()>(weights, units, 2 * group, values.group_end(group), matmul);
    });
  }
}

}  // namespace OCTAVO_ISA
