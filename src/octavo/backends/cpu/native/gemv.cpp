#include "gemv.h"

#include "bytes.h"

namespace OCTAVO_ISA {
namespace {

// With more, moving the sums between panels costs what the streams gain.
constexpr int kGemvRows = std::min(kAccumulators / (2 * kParts), 8);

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

}  // namespace

// Floats are left out: their panels mostly lie whole pages apart, and would share cache sets.
GemvKernel choose_gemv(const Matrix& w, int rows) {
  if (w.in_bytes()) return byte_gemv(w, rows);
  GemvKernel kernel = nullptr;
  if constexpr (kPrefersFixed) {
    if (w.fixed() && !w.run && rows <= kGemvRows)
      with_rows<kGemvRows>(rows, [&](auto r) { kernel = fixed_gemv<r()>; });
  }
  return kernel;
}

}  // namespace OCTAVO_ISA
