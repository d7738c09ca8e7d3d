#include "bytes.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kByteRows = std::min(kRows, 12);  // that registers hold

// The vectors of a panel that registers hold for so many rows.
constexpr int held(int rows) { return std::min(kPanel / kLanes, rows * 4 < kAccumulators ? 4 : 2); }

// Adds one group, for the outputs from `column` on. Calls fetch() so many times on the way.
template <class C, int R, int Fetches, class Fetch>
INLINE void add_group(const ByteGroup* x, const char* from, const char* header, int column,
                      float* out, Fetch&& fetch) {
  constexpr int V = held(R), kSteps = kByteGroup / 4;
  Bits sums[R][V];
  UNROLLED (int r = 0; r < R; ++r)
    UNROLLED (int v = 0; v < V; ++v) sums[r][v] = Bits{} + x->starts[r];
  UNROLLED (int step = 0; step < kSteps; ++step) {
    UNROLLED (int i = step; i < Fetches; i += kSteps) fetch();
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
    const RunScales scales = RunScales::read<C::kZeros>(header + (column + v * kLanes) * 2);
    UNROLLED (int r = 0; r < R; ++r) {
      float* to = out + r * kPanel + column + v * kLanes;
      store(to, scales.add<C::kZeros>(sums[r][v], *x, r, load(to)));
    }
  }
}

template <class C, int R>
NOINLINE void multiply_bytes(const Slice& slice) {
  constexpr int kWidth = held(R) * kLanes, kPasses = kPanel / kWidth;
  constexpr int kFetches = (R < kRows ? 2 * C::kPairBytes / kLine : 8) / kPasses + 2;
  const int run = slice.matrix.run / 2, groups = slice.depth / 2;
  const int header_bytes = slice.matrix.header_bytes();
  if (!slice.resume) std::fill_n(slice.sums, R * kPanel, 0.0f);
  Streams streams(slice.ahead, groups * kPasses * kFetches);
  for (int column = 0; column < kPanel; column += kWidth) {
    const auto* x = reinterpret_cast<const ByteGroup*>(slice.operand);
    const char *from = slice.weights, *header = nullptr;
    for (int group = 0; group < groups; ++group, ++x, from += 2 * C::kPairBytes) {
      if ((group & (run - 1)) == 0) header = from, from += header_bytes;
      add_group<C, R, kFetches>(x, from, header, column, slice.sums, [&] { streams.fetch(); });
    }
  }
}

template <class C, int R>
NOINLINE void multiply_panels(const Gemv& gemv) {
  constexpr int kWidth = held(R) * kLanes, kFetches = 2 * C::kPairBytes / kLine * kWidth / kPanel;
  const auto [slice, panels, pitch] = gemv;
  const int run = slice.matrix.run / 2, header_bytes = slice.matrix.header_bytes();
  if (!slice.resume) std::fill_n(slice.sums, panels * R * kPanel, 0.0f);
  const auto* x = reinterpret_cast<const ByteGroup*>(slice.operand);
  const char *from = slice.weights, *header = nullptr;
  ptrdiff_t jumps[kMostGemvPanels * (2 * C::kPairBytes / kLine + 2)];
  PanelStreams streams(from, gemv, jumps);
  for (int group = 0; group < slice.depth / 2; ++group, ++x, from += 2 * C::kPairBytes) {
    const bool starts_run = (group & (run - 1)) == 0;
    if (starts_run) header = from, from += header_bytes;
    streams.start_round();
    for (int i = 0; i < panels; ++i) {
      UNROLLED (int line = 0; line < (1 + C::kZeros) * starts_run; ++line) streams.fetch();
      for (int column = 0; column < kPanel; column += kWidth)
        add_group<C, R, kFetches>(x, from + i * pitch, header + i * pitch, column,
                                  slice.sums + i * R * kPanel, [&] { streams.fetch(); });
    }
  }
}

// Calls f(Codes<...>{}, the rows as a constant).
template <class F>
INLINE void visit_bytes(const Matrix& w, int rows, F&& f) {
  visit_codes(w, [&]<class C>(C codes) {
    if constexpr (multiplies_bytes(C::kEncoding))
      with_rows<kByteRows>(rows, [&](auto r) { f(codes, r); });
  });
}

}  // namespace

GemvKernel byte_gemv(const Matrix& w, int rows) {
  GemvKernel kernel = nullptr;
  if (rows <= kByteRows)
    visit_bytes(w, rows, [&]<class C>(C, auto r) { kernel = multiply_panels<C, r()>; });
  return kernel;
}

Kernel byte_kernel(const Matrix& w, int rows) {
#ifdef __AMX_BF16__
  if (rows > kByteRows) return amx_byte_kernel(w);
#endif
  Kernel kernel{};
  visit_bytes(w, rows, [&]<class C>(C, auto r) { kernel.run = multiply_bytes<C, r()>; });
  return kernel;
}

}  // namespace OCTAVO_ISA
