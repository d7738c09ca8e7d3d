#include "bytes.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kByteRows = std::min(kRows, 12);  // that registers hold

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
    for (int group = 0; group < groups; ++group, ++x, from += 2 * C::kPairBytes) {
      if ((group & (run - 1)) == 0) header = from + column * 2, from += header_bytes;
      streams.fetch(), streams.fetch();
      Bits sums[R][V];
      UNROLLED (int r = 0; r < R; ++r)
        UNROLLED (int v = 0; v < V; ++v) sums[r][v] = Bits{} + x->starts[r];
      UNROLLED (int step = 0; step < kSteps; ++step) {
        UNROLLED (int i = step; i < kFetches; i += kSteps) streams.fetch();
        Bits codes[V];
        UNROLLED (int v = 0; v < V; ++v)
          codes[v] = read_quads<C>(from + (column + v * kLanes) * 4, step);
        UNROLLED (int r = 0; r < R; ++r) {
          const Bits left = Bits{} + load<uint32_t>(x->codes[r] + 4 * step);
          UNROLLED (int v = 0; v < V; ++v) sums[r][v] = add_quads(codes[v], left, sums[r][v]);
        }
        asm("" : "+r"(from), "+r"(x), "+r"(out));  // or the next steps' loads move up, and spill
      }
      UNROLLED (int v = 0; v < V; ++v) {
        const RunScales scales = RunScales::read<C::kZeros>(header + v * kLanes * 2);
        UNROLLED (int r = 0; r < R; ++r) {
          float* to = out + r * kPanel + v * kLanes;
          store(to, scales.add<C::kZeros>(sums[r][v], *x, r, load(to)));
        }
      }
    }
  }
}

}  // namespace

Kernel byte_kernel(const Matrix& w, int rows) {
#ifdef __AMX_BF16__
  if (rows > kByteRows) return amx_byte_kernel(w);
#endif
  Kernel kernel{};
  visit_codes(w, [&]<class C>(C) {
    if constexpr (multiplies_bytes(C::kEncoding))
      with_rows<kByteRows>(rows, [&](auto r) { kernel.run = multiply_bytes<C, r()>; });
  });
  return kernel;
}

}  // namespace OCTAVO_ISA
