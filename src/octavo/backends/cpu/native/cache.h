// One layer's paged cache, and the way of queries, keys and values out of the QKV product.
#pragma once

#include "pool.h"
#include "step.h"
#include "tile.h"

namespace OCTAVO_ISA {

constexpr int kMaxHeadSize = 512;

// So many consecutive blocks keep each head's leaves together. A sequence's blocks are mostly
// consecutive, so attention reads long runs, and memory is still touched only as it fills.
constexpr int kShelf = 64;

// Laid out as [shelf][head][block][leaf]. A leaf is 16 tokens of one head: their keys, then their
// values. Keys are squares whose columns are tokens; values, squares whose columns are channels. A
// scaled encoding's squares are followed by a float for each token.
//
// Kernels read whole leaves, so writing a leaf's first token clears it: nothing stale is ever read.
struct Cache {
  char* data;
  Format k, v;
  int blocks, block_size, heads, head_size;

  int squares() const { return ceil_div(head_size, kSide); }
  int scales_offset(Format f) const { return squares() * square_bytes(f.encoding); }
  int bytes(Format f) const { return scales_offset(f) + (is_scaled(f.encoding) ? kSide * 4 : 0); }
  int leaf_bytes() const { return bytes(k) + bytes(v); }
  size_t block_bytes() const { return size_t(block_size / kSide) * heads * leaf_bytes(); }

  char* leaf(const Segment& segment, int head, int position) const {
    const int block = segment.blocks[position / block_size], first = block / kShelf * kShelf;
    const size_t run =
        size_t(first) * heads + head * std::min(kShelf, blocks - first) + block % kShelf;
    return data + (run * block_size + position % block_size) / kSide * leaf_bytes();
  }
};

// Rows of all query heads, then all key heads, then all value heads.
struct Heads {
  Rows qkv;
  int query_heads, size;
  const float *q_gain, *k_gain;  // null without QK norm
  float epsilon;
  Rows angles;  // its data is null without rotary embeddings

  // These write a head, normed and turned, with zeros up to a multiple of 16.
  void query(int row, int head, float* out) const { rotated(row, head, q_gain, out); }
  void key(int row, int head, float* out) const { rotated(row, query_heads + head, k_gain, out); }
  void rotated(int row, int index, const float* gain, float* out) const;
  void plain(int row, int index, float* out) const;
};

void write_cache(Pool& pool, const Step& step, const Heads& heads, const Cache& cache);

}  // namespace OCTAVO_ISA
