#include "cache.h"

#include <cmath>

namespace OCTAVO_ISA {
namespace {

// Encodes one token's head vector into the keys or the values of its leaf.
template <class S, bool Key>
void put(const float* x, int squares, int slot, char* to) {
  float scale = 1;
  if constexpr (is_scaled(S::kEncoding)) {
    Vec most{};
    for (int i = 0; i < squares * kSide; i += kLanes) most = max(most, abs(load(x + i)));
    scale = max_of(most) / 127;
    store(to + squares * S::kBytes + slot * 4, scale);
  }
  // An index is the sum of a depth's part and a column's part.
  auto* codes =
      reinterpret_cast<typename S::Code*>(to) + (Key ? S::index(0, slot) : S::index(slot, 0));
  for (int square = 0; square < squares; ++square, x += kSide, codes += kSide * kSide) {
    uint32_t encoded[kSide];
    for (int i = 0; i < kSide; i += kLanes) {
      const bool divide = is_scaled(S::kEncoding) && scale > 0;
      store(encoded + i, S::encode(divide ? load(x + i) / scale : load(x + i)));
    }
  UNROLL for (int i = 0; i < kSide; ++i)
      codes[Key ? S::index(i, 0) : S::index(0, i)] = typename S::Code(encoded[i]);
  }
}

}  // namespace

void Heads::plain(int row, int index, float* out) const {
  std::copy_n(qkv.row(row) + index * size, size, out);
  std::fill(out + size, out + round_up(size, kSide), 0.0f);
}

void Heads::rotated(int row, int index, const float* gain, float* __restrict out) const {
  plain(row, index, out);
  if (gain) {
    Vec squares{};
    for (int i = 0; i < size; i += kLanes) squares = fma(load(out + i), load(out + i), squares);
    const float scale = 1 / std::sqrt(sum_of(squares) / size + epsilon);
    for (int i = 0; i < size; i += kLanes) store(out + i, load(out + i) * scale * load(gain + i));
  }
  if (!angles.data) return;
  const int half = size / 2;
  const float *cos = angles.row(row), *sin = cos + half;
  for (int i = 0; i < half; ++i) {
    const float a = out[i], b = out[half + i];
    out[i] = a * cos[i] - b * sin[i];
    out[half + i] = b * cos[i] + a * sin[i];
  }
}

void write_cache(Pool& pool, const Step& step, const Heads& heads, const Cache& cache) {
  struct Run {  // tokens of one leaf, so that one thread clears and fills it
    const Segment* segment;
    int start, stop;
  };
  std::vector<Run> runs;
  for (const Segment& s : step.segments)
    for (int at = s.start, end = s.start + s.length; at < end; at = runs.back().stop)
      runs.push_back({&s, at, std::min(end, round_up(at + 1, kSide))});

  pool.run(int(runs.size()), 4, [&](int index) {
    const auto [segment, start, stop] = runs[index];
    
    alignas(kLine) float x[kMaxHeadSize];
    for (int head = 0; head < cache.heads; ++head) {
      char *keys = cache.leaf(*segment, head, start), *values = keys + cache.bytes(cache.k);
      if (start % kSide == 0) std::memset(keys, 0, cache.leaf_bytes());
      for (int position = start; position < stop; ++position) {
        const int row = segment->row + position - segment->start, slot = position % kSide;
        heads.key(row, head, x);
        cache.k.visit([&]<class S>(S) { put<S, true>(x, cache.squares(), slot, keys); });
        heads.plain(row, heads.query_heads + cache.heads + head, x);
        cache.v.visit([&]<class S>(S) { put<S, false>(x, cache.squares(), slot, values); });
      }
    }
  });
}

}  // namespace OCTAVO_ISA
