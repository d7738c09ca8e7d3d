#include "bytes.h"

#include "codes.h"

namespace OCTAVO_ISA {
namespace {

alignas(kLine) constexpr std::array<int8_t, kLine> kE2M1Bytes = [] {
  std::array<int8_t, kLine> table = kE2M1Table;
  for (int8_t& each : table) each = int8_t(each / 8 + code_offset(Encoding::kE2M1));
  return table;
}();

// Four depths of `kLanes` outputs.
template <class C>
INLINE Bits read_quads(const char* codes, int step) {
  const Bits word = load<Bits>(codes + C::words_at(4 * step));
  if constexpr (C::kBits == 8) return word;
  const Bits nibbles = word >> step % 2 * 4 & 0x0f0f0f0f;
  return C::kEncoding == Encoding::kE2M1 ? look_up(kE2M1Bytes.data(), nibbles) : nibbles;
}

// Adds a group's integer sums for `kLanes` outputs to their floats.
template <class C, int R>
INLINE void add_group(const ByteGroup* x, const char* header, auto sums, float* to) {
  const Ints multipliers = widen(load<Shorts>(header));
  const Vec scale = to_floats(multipliers), start = scale * -kRounder;
  const Bits twice = Bits(multipliers) << 16 | (Bits(multipliers) & 0xffff);
  Vec zero{};
  if constexpr (C::kZeros) zero = -to_floats(widen(load<Shorts>(header + kPanel * 2))) * scale;
  UNROLLED (int r = 0; r < R; ++r) {
    Vec y = kHasWideQuads ? fma(Vec(sums(r)), scale, start)
                          : to_floats(Ints(multiply_pairs(sums(r), twice)));
    if constexpr (C::kZeros) y = fma(zero, splat(x[r].sum), y);
    store(to + r * kPanel, fma(y, splat(x[r].scale), load(to + r * kPanel)));
  }
}

template <class C, int R>
NOINLINE void multiply_bytes(const Slice& slice) {
  constexpr int V = std::min(kPanel / kLanes, R * 4 < kAccumulators ? 4 : 2);
  constexpr int kPasses = kPanel / kLanes / V, kSteps = kByteGroup / 4;
  constexpr int kFetches = R < kRows ? 2 * C::kPairBytes / kLine / kPasses : kSteps / kPasses;
  const int run = slice.matrix.run / 2, groups = slice.depth / 2;
  const int header_bytes = slice.matrix.header_bytes();
  if (!slice.resume) std::fill_n(slice.sums, R * kPanel, 0.0f);
  Streams streams(slice.ahead, groups * kPasses * (kFetches + 2));
  for (int column = 0; column < kPanel; column += V * kLanes) {
    const auto* x = reinterpret_cast<const ByteGroup*>(slice.operand);
    const char *from = slice.weights, *header = nullptr;
    float* out = slice.sums + column;
    for (int group = 0; group < groups; ++group, x += kRows, from += 2 * C::kPairBytes) {
      if ((group & (run - 1)) == 0) header = from + column * 2, from += header_bytes;
      streams.fetch(), streams.fetch();
      Bits sums[R][V];
      UNROLLED (int r = 0; r < R; ++r)
        UNROLLED (int v = 0; v < V; ++v) sums[r][v] = Bits{} + x[r].start;
      UNROLLED (int step = 0; step < kSteps; ++step) {
        UNROLLED (int i = step; i < kFetches; i += kSteps) streams.fetch();
        Bits codes[V];
        UNROLLED (int v = 0; v < V; ++v)
          codes[v] = read_quads<C>(from + (column + v * kLanes) * 4, step);
        UNROLLED (int r = 0; r < R; ++r) {
          const Bits left = Bits{} + load<uint32_t>(x[r].codes + 4 * step);
          UNROLLED (int v = 0; v < V; ++v) sums[r][v] = add_quads(codes[v], left, sums[r][v]);
        }
        asm("" : "+r"(from), "+r"(x));  // or the next steps' loads move up, and spill
      }
      UNROLLED (int v = 0; v < V; ++v)
        add_group<C, R>(x, header + v * kLanes * 2, [&](int r) { return sums[r][v]; },
                        out + v * kLanes);
    }
  }
}

}  // namespace

Kernel byte_kernel(const Matrix& w, int rows) {
  Kernel kernel = nullptr;
  visit_codes(w, [&]<class C>(C) {
    if constexpr (multiplies_bytes(C::kEncoding))
      with_rows<kRows>(rows, [&](auto r) { kernel = multiply_bytes<C, r()>; });
  });
  return kernel;
}

}  // namespace OCTAVO_ISA
