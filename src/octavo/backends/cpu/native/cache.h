// One layer's paged cache.
#pragma once

#include "batch.h"
#include "heads.h"
#include "pool.h"

namespace OCTAVO_ISA {

// So many consecutive blocks keep each head's leaves together. A sequence's blocks are mostly
// consecutive, so attention reads long runs, and memory is still touched only as it fills.
constexpr int kShelf = 64;

constexpr int kScalesBytes = kSide * 2;  // a bfloat16 for each token of a leaf

constexpr int kFirstTokens = 16, kLatestTokens = 64, kCentredTokens = 64;  // as in spec/formats.py

// The keys or the values of a cache.
struct Side {
  Format format;
  bool fixed;                    // its integers are multiplied as such; see fixed_span.cpp
  int size, microtiles, groups;  // of a head; `groups` counts its scales
  int codes_at, scales_at;       // in a leaf
  const float* statics;          // for each head, its static scale

  float factor(int head) const { return statics[head] * format.factor(); }
  bool rotated() const {
    return format.encoding == Encoding::kInt8 || format.encoding == Encoding::kInt4;
  }
  // A token's one scale goes into its score or its weight. Else they go in as codes are read.
  bool scaled_by_token() const { return groups && !fixed && format.encoding != Encoding::kInt4; }
  int group_of(int microtile) const { return std::min(microtile / 2, groups - 1); }
  int group_end(int group) const { return group + 1 < groups ? 2 * group + 2 : microtiles; }
  int codes_bytes() const { return microtiles * microtile_bytes(format.encoding); }
};

// `KeyStatistics` of spec/formats.py, as [head][channel] in whole micro-tiles.
struct Centring {
  const float *mean = nullptr, *balance = nullptr;
  int padded = 0;
  Rope rope = {};  // with a row for each `kCentredTokens` positions

  explicit operator bool() const { return mean; }

  void centre(int head, int position, float* out) const {
    std::copy_n(mean + head * padded, padded, out);
    if (rope.angles.data) rope.apply(position / kCentredTokens, out);
  }
};

// Laid out as [shelf][head][block][leaf]. A leaf is 16 tokens of one head: their keys, their
// values, and the scales of each as [group][token]. Keys are micro-tiles whose columns are tokens;
// values, micro-tiles whose columns are channels. Where cache groups share the memory, a block must
// be in one piece, so it is [block][head][leaf] with a `stride`.
//
// Kernels read whole leaves, so writing a leaf's first token clears it: nothing stale is ever read.
struct Cache {
  char* data = nullptr;
  Side k, v;
  int blocks = 0, block_size, heads, head_size, leaf_bytes;
  bool latent;                  // the values are scored too, and the keys have a size of their own
  int table = 0;                // which of a segment's block tables is this layer's
  size_t stride = 0;            // bytes from a block to the next, if there are no shelves
  const Cache* fine = nullptr;  // the 8-bit copy beside a 4-bit cache
  Centring centring;            // of the keys of both

  Cache(Encoding dtype, Encoding k, Encoding v, int block_size, int heads, int head_size,
        int rope_size);

  size_t block_bytes() const { return size_t(block_size / kSide) * heads * leaf_bytes; }

  char* leaf(const Segment& segment, int head, int position) const {
    const int block = segment.block_tables[table][position / block_size];
    if (stride)
      return data + block * stride +
             (size_t(head) * block_size + position % block_size) / kSide * leaf_bytes;
    const int first = block / kShelf * kShelf;
    const size_t run =
        size_t(first) * heads + head * std::min(kShelf, blocks - first) + block % kShelf;
    return data + (run * block_size + position % block_size) / kSide * leaf_bytes;
  }
};

void write_cache(Pool& pool, const Batch& step, const Heads& heads, const Cache& cache);

// Decodes a leaf's keys or values into micro-tiles of `side.format.plain()`, `pitch` bytes apart.
void decode(const Side& side, bool keys, const char* leaf, char* to, int pitch);

}  // namespace OCTAVO_ISA
