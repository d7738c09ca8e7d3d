#include "bytes.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kByteRows = std::min(kRows, 12);  // that registers hold

constexpr int kVectors = kPanel / kLanes, kSteps = kByteGroup / 4;
constexpr int kManyRows = 4 * kRows;

// The vectors of a panel that registers hold for so many rows.
constexpr int held(int rows) { return std::min(kVectors, rows * 4 < kAccumulators ? 4 : 2); }

// Adds one group of R rows from `Top` on to their totals, for V vectors of outputs. `from` and
// `header` are at the first of those. Calls fetch() so many times on the way.
template <class C, int Top, int R, int V, int Fetches, int Stride, class Fetch>
INLINE void add_group(const ByteGroup* x, const char* from, const char* header,
                      Vec (*totals)[Stride], Fetch&& fetch) {
  Bits sums[R][V];
  UNROLLED (int r = 0; r < R; ++r)
    UNROLLED (int v = 0; v < V; ++v) sums[r][v] = Bits{} + x->starts[Top + r];
  UNROLLED (int step = 0; step < kSteps; ++step) {
    UNROLLED (int i = step; i < Fetches; i += kSteps) fetch();
    Bits codes[V];
    UNROLLED (int v = 0; v < V; ++v) codes[v] = read_bytes<C>(from + v * sizeof(Bits), step);
    UNROLLED (int r = 0; r < R; ++r) {
      const Bits left = Bits{} + load<uint32_t>(x->codes[Top + r] + 4 * step);
      UNROLLED (int v = 0; v < V; ++v) sums[r][v] = dot4(codes[v], left, sums[r][v]);
    }
    // Or the loads of the next steps, and of totals that are in memory, move up and spill.
    asm("" : "+r"(from), "+r"(x));
    if constexpr (2 * R * V > kAccumulators) asm("" : "+r"(totals) : "r"(x));
  }
  UNROLLED (int v = 0; v < V; ++v) {
    const RunScales scales = RunScales::read<C::kZeros>(header + v * kLanes * 2);
    UNROLLED (int r = 0; r < R; ++r)
      totals[r][v] = scales.add<C::kZeros>(sums[r][v], *x, Top + r, totals[r][v]);
  }
}

// The totals of a panel, from one of its vectors on.
INLINE auto totals_from(float* sums, int vector) {
  return reinterpret_cast<Vec(*)[kVectors]>(sums + vector * kLanes);
}

template <class C, int Top, int R, int Fetches>
INLINE void multiply_rows(const Slice& slice, Streams& streams) {
  const int run = slice.matrix.run / 2, groups = slice.depth / 2;
  const int header_bytes = slice.matrix.header_bytes();
  for (int first = 0; first < kVectors; first += 2) {
    auto add_groups = [&](auto totals) __attribute__((always_inline)) {
      const auto* x = reinterpret_cast<const ByteGroup*>(slice.operand);
      const char *from = slice.weights, *header = nullptr;
      for (int group = 0; group < groups; ++group, ++x, from += 2 * C::kPairBytes) {
        if ((group & (run - 1)) == 0) header = from + first * kLanes * 2, from += header_bytes;
        add_group<C, Top, R, 2, Fetches>(x, from + first * sizeof(Bits), header, totals,
                                         [&] { streams.fetch(); });
      }
    };
    const auto stored = totals_from(slice.sums + Top * kPanel, first);
    if constexpr (4 * R > kAccumulators) {
      add_groups(stored);
    } else {
      Vec totals[R][2];
      UNROLLED (int r = 0; r < R; ++r) totals[r][0] = stored[r][0], totals[r][1] = stored[r][1];
      add_groups(totals);
      UNROLLED (int r = 0; r < R; ++r) stored[r][0] = totals[r][0], stored[r][1] = totals[r][1];
    }
  }
}

// Six rows at most go together, since 32 registers then hold their totals too. With `ManyRows`,
// many tiles share the fetching of the next slice, and a copy of this one in whole bytes.
template <class C, int R, bool ManyRows = false>
NOINLINE void multiply_bytes(const Slice& slice) {
  constexpr int kUpper = R > 6 ? ceil_div(R, 2) : R, kPasses = kVectors / 2 * (1 + (R > kUpper));
  constexpr int kLines = R < kRows ? 2 * C::kPairBytes / kLine : 8;
  constexpr int kFetches = ManyRows ? 2 : kLines / kPasses + 2;
  if (!slice.resume) std::fill_n(slice.sums, R * kPanel, 0.0f);
  Streams streams(slice.ahead, slice.depth / 2 * kPasses * kFetches);
  multiply_rows<C, 0, kUpper, kFetches>(slice, streams);
  if constexpr (R > kUpper) multiply_rows<C, kUpper, R - kUpper, kFetches>(slice, streams);
}

template <class C, int R>
NOINLINE void byte_gemv(const Gemv& gemv) {
  constexpr int V = held(R), kFetches = 2 * C::kPairBytes / kLine * V / kVectors;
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
      for (int v = 0; v < kVectors; v += V)
        add_group<C, 0, R, V, kFetches>(
            x, from + i * pitch + v * sizeof(Bits), header + i * pitch + v * kLanes * 2,
            totals_from(slice.sums + i * R * kPanel, v), [&] { streams.fetch(); });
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

GemvKernel choose_byte_gemv(const Matrix& w, int rows) {
  GemvKernel kernel = nullptr;
  if (rows <= kByteRows)
    visit_bytes(w, rows, [&]<class C>(C, auto r) { kernel = byte_gemv<C, r()>; });
  return kernel;
}

Kernel choose_byte_kernel(const Matrix& w, int rows, int all) {
#ifdef __AMX_BF16__
  if (rows > kByteRows) return amx_byte_kernel(w);
#endif
  Kernel kernel{};
  visit_bytes(w, rows, [&]<class C>(C, auto r) {
    kernel = {multiply_bytes<C, r()>, false};
    if constexpr (decltype(r)::value == kRows) {
      if (all >= kManyRows)
        kernel = {multiply_bytes<Codes<Encoding::kInt8, C::kZeros>, kRows, true>, C::kBits == 4};
    }
  });
  return kernel;
}

#ifndef __AMX_BF16__
void unpack_bytes(const Matrix& w, const char* slice, int depth, char* to) {
  const int run = w.run / 2, header_bytes = w.header_bytes();
  visit_codes(w, [=]<class C>(C) mutable {
    for (int group = 0; group < depth / 2; ++group, slice += 2 * C::kPairBytes) {
      for (int at = 0; (group & (run - 1)) == 0 && at < header_bytes; at += kLine)
        std::memcpy(to, slice, kLine), to += kLine, slice += kLine;
      UNROLLED (int step = 0; step < kSteps; ++step)
        UNROLLED (int v = 0; v < kVectors; ++v, to += sizeof(Bits))
          store(to, read_bytes<C>(slice + v * sizeof(Bits), step));
    }
  });
}
#endif

}  // namespace OCTAVO_ISA
