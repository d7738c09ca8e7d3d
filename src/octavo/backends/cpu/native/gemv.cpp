#include "gemv.h"

#include "bytes.h"

namespace OCTAVO_ISA {
namespace {

// With more, moving the sums between panels costs what the streams gain.
constexpr int kGemvRows = std::min(kAccumulators / (2 * kParts), 8);
constexpr int kPackedRows = std::min(kRows, 4);  // up to so many decode their weights in registers

template <int R>
NOINLINE __attribute__((flatten)) void fixed_gemv(const Gemv& gemv) {
  using S = MicroTile<Encoding::kInt16, true>;
  auto [slice, panels, pitch] = gemv;
  Tile<S, R, 2> tiles[kMostGemvPanels];
  for (int i = 0; i < panels; ++i) tiles[i].clear();
  const char* weights = slice.weights + kPanel * 4;
  ptrdiff_t jumps[kMostGemvPanels * 2 * S::kBytes / kLine];
  PanelStreams streams(weights, gemv, jumps);
  auto fetch = [&](int bytes) {
    UNROLLED (int at = 0; at < bytes; at += kLine) streams.fetch();
  };
  for (int microtile = 0; microtile < slice.depth; ++microtile, weights += 2 * S::kBytes) {
    const char* const microtiles[2] = {weights, weights + S::kStepBytes};
    streams.start_round();
    for (int i = 0; i < panels; ++i) {
      Tile<S, R, 2> tile;
      tile.assign(tiles[i]);
      tile.template add<2>(slice.operand + microtile * tile.kOperandBytes, microtiles, i * pitch,
                           fetch);
      tiles[i].assign(tile);
    }
  }
  for (int i = 0; i < panels; ++i, slice.weights += pitch, slice.sums += R * kPanel)
    add_fixed(slice, 0, tiles[i].sums);
}

template <class C, int R>
NOINLINE void packed_gemv(const Gemv& gemv) {
  // As many vectors side by side as leave registers for their scales.
  constexpr int kVectors = kPanel / kLanes, kSteps = kSide / 2, kLines = C::kPairBytes / kLine;
  constexpr int V = std::min(kVectors, (R + 2) * 4 <= kAccumulators ? 4 : 2);
  auto [slice, panels, pitch] = gemv;
  const int run = slice.matrix.run, header_bytes = slice.matrix.header_bytes();
  Bits all[kMostGemvPanels][R][kVectors];
  std::memset(all, 0, panels * sizeof *all);
  const char *a = slice.operand, *from = slice.weights + kPanel * 4, *header = nullptr;
  ptrdiff_t jumps[kMostGemvPanels * (kLines + 2)];
  PanelStreams streams(from, gemv, jumps);
  for (int microtile = 0; microtile < slice.depth; ++microtile, from += C::kPairBytes) {
    const int more = microtile & (run - 1) ? 0 : header_bytes;
    if (more) header = from, from += more;
    streams.start_round();
    for (int i = 0; i < panels; ++i) {
      for (int at = 0; at < more; at += kLine) streams.fetch();
      UNROLLED (int line = 0; line < kLines; ++line) streams.fetch();
      for (int first = 0; first < kVectors; first += V) {
        typename C::Fixed readers[V];
        Bits sums[R][V];
        UNROLLED (int v = 0; v < V; ++v) {
          readers[v].start(header + i * pitch, (first + v) * kLanes);
          UNROLLED (int r = 0; r < R; ++r) sums[r][v] = all[i][r][first + v];
        }
        UNROLLED (int step = 0; step < kSteps; ++step)
          UNROLLED (int v = 0; v < V; ++v) {
            const Bits right = Bits(readers[v].read(from + i * pitch, step, (first + v) * kLanes));
            UNROLLED (int r = 0; r < R; ++r) {
              const Bits left = Bits{} + load<uint32_t>(a + (r * kSteps + step) * 4);
              sums[r][v] = add_pairs(left, right, sums[r][v]);
            }
          }
        UNROLLED (int r = 0; r < R; ++r)
          UNROLLED (int v = 0; v < V; ++v) all[i][r][first + v] = sums[r][v];
      }
      asm("" : "+r"(a));  // or the rows' broadcasts move out of the loop, and spill
    }
    a += kRows * kSide * 2;
  }
  for (int i = 0; i < panels; ++i, slice.weights += pitch, slice.sums += R * kPanel)
    add_fixed(slice, 0, all[i]);
}

}  // namespace

// Floats are left out: their panels mostly lie whole pages apart, and would share cache sets.
GemvKernel choose_gemv(const Matrix& w, int rows) {
  if (w.in_bytes()) return choose_byte_gemv(w, rows);
  GemvKernel kernel = nullptr;
  if (w.fixed() && w.run && rows <= kPackedRows)
    visit_codes(w, [&]<class C>(C) {
      with_rows<kPackedRows>(rows, [&](auto r) { kernel = packed_gemv<C, r()>; });
    });
  if constexpr (kPrefersFixed) {
    if (w.fixed() && !w.run && rows <= kGemvRows)
      with_rows<kGemvRows>(rows, [&](auto r) { kernel = fixed_gemv<r()>; });
  }
  return kernel;
}

}  // namespace OCTAVO_ISA
