// The way of queries, keys and values out of the QKV matmul.
#pragma once

#include "tile.h"

namespace OCTAVO_ISA {

constexpr int kMaxHeadSize = 512;

// RoPE on the first `angles.width` channels of a head.
struct Rope {
  Rows angles;  // for each row the cosines, then the sines; its data is null without RoPE
  bool interleaved;

  void apply(int row, float* __restrict x) const;
};

// Rows of all query heads, then all key heads, then all value heads. A layer that reads
// another's cache has only the first. In latent attention, those of queries and keys are shorter,
// and the queries for the latent follow.
struct Heads {
  Rows qkv;
  int query_heads, kv_heads, key_size, size;
  const float *q_norm, *k_norm;  // null without QK-norm
  float epsilon;
  Rope rope;

  // Writes a head, with zeros up to a multiple of 16. Queries and keys get QK-norm and RoPE.
  // Returns its size.
  int read(int row, int index, float* out) const;

  // Prefetches a head, if it and those before it have the keys' size.
  void fetch(int row, int index) const { prefetch(qkv.row(row) + index * key_size, key_size * 4); }

  void query(int row, int head, float* out) const { read(row, head, out); }
  void key(int row, int head, float* out) const { read(row, query_heads + head, out); }
  void value(int row, int head, float* out) const { key(row, kv_heads + head, out); }
  void latent_query(int row, int head, float* out) const { value(row, kv_heads + head, out); }
};

// Copies every head of some rows, densely.
void watch(const Heads& heads, int rows, float* out);

// The Hadamard transform, its own inverse, in blocks of the largest power of two that divides
// `size`. `x` is padded to whole vectors.
void hadamard(float* x, int size);

}  // namespace OCTAVO_ISA
