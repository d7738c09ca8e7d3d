// backends/reference/cache.py defines the formats.
#include "cache.h"

#include "fixed_span.h"

namespace OCTAVO_ISA {
namespace {

constexpr float kInt4Divisors[] = {6.9f, 7.2f, 7.5f, 7.8f, 8.1f, 8.4f, 8.7f, 9.0f};

// Stores a scale, and returns it as it was rounded.
float put_scale(float scale, char* to) {
  const uint16_t bits = uint16_t(MicroTile<Encoding::kBfloat16, false>::encode(splat(scale))[0]);
  store(to, bits);
  return std::bit_cast<float>(uint32_t(bits) << 16);
}

// The value that is furthest from zero, or NaN if any is not finite.
float extreme(const float* x, int count) {
  Vec high{}, low{}, poison{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec each = load(x + i);
    high = max(high, each), low = max(low, -each), poison += each * 0;
  }
  const float up = max_of(high), down = max_of(low);
  return (up >= down ? up : -down) + sum_of(poison);
}

void divide(float* x, int count, float by) {
  for (int i = 0; by != 0 && by != 1 && i < count; i += kLanes) store(x + i, load(x + i) / by);
}

// Turns a group into codes, and returns its scale.
float fit_int4(float* x, int count) {
  auto codes = [&](int i, float divisor) {
    return rounded(-max(-max(load(x + i) * -divisor, splat(-8)), splat(-7)));
  };
  const float unit = extreme(x, count);
  if (unit != unit) std::fill_n(x, count, 0.0f);
  divide(x, count, unit == unit ? unit : 1);
  float best_gain = -1, best_fit = 0, best = 0;
  for (float divisor : kInt4Divisors) {
    Vec along{}, squares{};
    for (int i = 0; i < count; i += kLanes) {
      const Vec code = codes(i, divisor);
      along = fma(code, load(x + i), along), squares = fma(code, code, squares);
    }
    const float sum = sum_of(along), fit = sum / std::max(sum_of(squares), 1.0f);
    if (fit * sum > best_gain) best_gain = fit * sum, best_fit = fit, best = divisor;
  }
  for (int i = 0; i < count; i += kLanes) store(x + i, codes(i, best));
  return best_fit * unit;
}

template <bool Key>
void put_int4(const Side& side, float* x, int slot, char* leaf) {
  for (int group = 0; group < side.groups; ++group) {
    const int microtiles = side.group_end(group) - 2 * group;
    const float scale = fit_int4(x + 2 * group * kSide, microtiles * kSide);
    put_scale(scale, leaf + side.scales_at + group * kScalesBytes + slot * 2);
  }
  auto* words = reinterpret_cast<uint32_t*>(leaf + side.codes_at);
  for (int microtile = 0; microtile < side.microtiles; ++microtile, words += 2 * kSide) {
    UNROLLED (int i = 0; i < kSide; ++i) {
      uint32_t& word = words[Key ? nibble_word(i, slot) : nibble_word(slot, i)];
      const int shift = nibble_shift(Key ? i : slot);
      word = (word & ~(15u << shift)) | (uint32_t(int(*x++)) & 15) << shift;
    }
  }
}

template <class S, bool Key>
void put_codes(const float* x, int microtiles, int slot, char* to) {
  // An index is the sum of a depth's part and a column's part.
  auto* codes =
      reinterpret_cast<typename S::Code*>(to) + (Key ? S::index(0, slot) : S::index(slot, 0));
  for (int microtile = 0; microtile < microtiles; ++microtile, x += kSide, codes += kSide * kSide) {
    uint32_t encoded[kSide];
    for (int i = 0; i < kSide; i += kLanes) store(encoded + i, S::encode(load(x + i)));
    UNROLLED (int i = 0; i < kSide; ++i)
      codes[Key ? S::index(i, 0) : S::index(0, i)] = typename S::Code(encoded[i]);
  }
}

// Encodes one token's head vector into its leaf.
template <bool Key>
void put(const Side& side, int head, const float* vector, int slot, char* leaf) {
  const int size = side.size;
  alignas(kLine) float x[kMaxHeadSize];
  std::copy_n(vector, side.microtiles * kSide, x);
  divide(x, size, side.statics[head]);
  if (side.rotated()) hadamard(x, size);
  if (side.format.encoding == Encoding::kInt4) return put_int4<Key>(side, x, slot, leaf);
  if (side.groups) {
    const float largest = side.format.encoding == Encoding::kInt8 ? 127 : 448;
    const float scale = std::abs(extreme(x, size)) / largest;
    divide(x, size, put_scale(scale, leaf + side.scales_at + slot * 2));
  }
  auto codes = [&]<class S>(S) {
    put_codes<S, Key>(x, side.microtiles, slot, leaf + side.codes_at);
  };
  side.fixed ? codes(FixedTile<Encoding::kInt8>{}) : side.format.visit(codes);
}

template <bool Key, bool Paired>
void decode_int4(const Side& side, const char* leaf, char* to, int pitch) {
  using Plain = typename MicroTile<Encoding::kBfloat16, Paired>::Plain;
  for (int microtile = 0; microtile < side.microtiles; ++microtile, to += pitch) {
    const char* words = leaf + side.codes_at + microtile * microtile_bytes(Encoding::kInt4);
    float scales[kSide];
    for (int i = 0; i < kSide; i += kLanes) {
      const char* at = leaf + side.scales_at + side.group_of(microtile) * kScalesBytes + i * 2;
      store(scales + i, from_bfloat16(load<Shorts>(at)));
    }
    for (int column = 0; column < kSide; column += kLanes) {
      auto value = [&](int depth) {
        const Bits word = load<Bits>(words + nibble_word(depth, column) * 4);
        const Vec code = to_floats(Ints(word << (28 - nibble_shift(depth))) >> 28);
        return code * (Key ? load(scales + column) : splat(scales[depth]));
      };
      UNROLLED (int step = 0; step < Plain::kSteps; ++step) {
        char* at = to + step * Plain::kStepBytes + column * 4;
        if constexpr (Paired) {
          const Bits low = Bits(value(2 * step)) + 0x8000,
                     high = Bits(value(2 * step + 1)) + 0x8000;
          store(at, low >> 16 | (high & 0xffff0000));
        } else {
          store(at, value(step));
        }
      }
    }
  }
}

Side make_side(Encoding e, bool paired, bool fixed, int size) {
  fixed &= e == Encoding::kInt8 || e == Encoding::kInt4;
  const bool scaled = e == Encoding::kInt8 || e == Encoding::kScaledE4M3;
  const int groups = e == Encoding::kInt4 ? std::max(size / 32, 1) : scaled;
  return {{e, paired && !fixed}, fixed, size, ceil_div(size, kSide), groups, 0, 0, nullptr};
}

}  // namespace

Cache::Cache(Encoding dtype, Encoding keys, Encoding values, int block_size, int heads,
             int head_size, int rope_size)
    : block_size(block_size), heads(heads), head_size(head_size), latent(rope_size) {
  const bool paired =
      kHasPairs && dtype == Encoding::kBfloat16 && fits_bfloat16(keys) && fits_bfloat16(values);
  const bool fixed = kFixedSpans && dtype != Encoding::kFloat32 && !latent;
  k = make_side(keys, paired, fixed, latent ? rope_size : head_size);
  v = make_side(values, paired, fixed, head_size);
  v.codes_at = k.codes_bytes();
  k.scales_at = v.codes_at + v.codes_bytes();
  v.scales_at = k.scales_at + k.groups * kScalesBytes;
  leaf_bytes = v.scales_at + v.groups * kScalesBytes;
}

void write_cache(Pool& pool, const Batch& step, const Heads& heads, const Cache& cache) {
  struct Run {  // tokens of one leaf, so that one thread clears and fills it
    const Segment* segment;
    int start, stop;
  };
  std::vector<Run> runs;
  for (const Segment& s : step.segments)
    for (int at = s.start, end = s.start + s.length; at < end; at = runs.back().stop)
      runs.push_back({&s, at, std::min(end, round_up(at + 1, kSide))});

  const int grain = runs.size() * 4 > step.tokens.size() ? 4 : 1;  // single tokens are too cheap
  pool.run(int(runs.size()), grain, [&](int index) {
    const Segment* segment = runs[index].segment;
    const int start = runs[index].start, stop = runs[index].stop;
    const Centring& centring = cache.centring;
    alignas(kLine) float x[kMaxHeadSize], centre[kMaxHeadSize];
    for (int head = 0; head < cache.heads; ++head) {
      auto open = [&](const Cache& each) {
        char* leaf = each.leaf(*segment, head, start);
        if (start % kSide == 0) std::memset(leaf, 0, each.leaf_bytes);
        return leaf;
      };
      char *leaf = open(cache), *fine = cache.fine ? open(*cache.fine) : nullptr;
      if (centring) centring.centre(head, start, centre);
      for (int position = start; position < stop; ++position) {
        const int row = segment->row + position - segment->start, slot = position % kSide;
        if (position + 2 < stop) heads.fetch(row + 2, heads.query_heads + head);
        if (position + 2 < stop && !cache.latent)
          heads.fetch(row + 2, heads.query_heads + cache.heads + head);
        heads.key(row, head, x);
        for (int i = 0; i < centring.padded; ++i)
          x[i] = (x[i] - centre[i]) * centring.balance[head * centring.padded + i];
        put<true>(cache.k, head, x, slot, leaf);
        if (fine) put<true>(cache.fine->k, head, x, slot, fine);
        heads.value(row, head, x);
        put<false>(cache.v, head, x, slot, leaf);
        if (fine) put<false>(cache.fine->v, head, x, slot, fine);
      }
    }
  });
}

void decode(const Side& side, bool keys, const char* leaf, char* to, int pitch) {
  if (side.format.encoding == Encoding::kInt4) {
    if (kHasPairs && side.format.paired)
      return (keys ? decode_int4<true, kHasPairs> : decode_int4<false, kHasPairs>)(side, leaf, to,
                                                                                   pitch);
    return (keys ? decode_int4<true, false> : decode_int4<false, false>)(side, leaf, to, pitch);
  }
  side.format.visit([=, from = leaf + side.codes_at, microtiles = side.microtiles]<class S>(S) {
    for (int i = 0; i < microtiles; ++i) S::decode(from + i * S::kBytes, to + i * pitch);
  });
}

}  // namespace OCTAVO_ISA
