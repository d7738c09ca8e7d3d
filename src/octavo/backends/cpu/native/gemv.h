// Matmuls of a few rows, which only wait for memory. Hardware keeps more lines in flight for many
// streams than for one, so these read several panels side by side. They give the bits of slice.h.
#pragma once

#include "slice.h"

namespace OCTAVO_ISA {

constexpr int kGemvPanels = 8, kMostGemvPanels = kGemvPanels * 3 / 2;

// The same slice of some panels that lie `pitch` bytes apart. The sums are [panel][row][kPanel].
struct Gemv {
  Slice first;
  int panels;
  ptrdiff_t pitch;
};

// Fetches a line of each panel in turn, a little ahead of where they are read. A round fetches
// equally many lines of each.
class PanelStreams {
 public:
  // `jumps` is room for a round's lines. It lies apart, so that the rest stays in registers.
  template <int Size>
  INLINE PanelStreams(const char* first, const Gemv& gemv, ptrdiff_t (&jumps)[Size])
      : at_(first + kLead / gemv.panels), jumps_(jumps) {
    constexpr int kLines = Size / kMostGemvPanels;
    std::fill_n(jumps, gemv.panels * kLines, gemv.pitch);
    for (int line = 1; line <= kLines; ++line)
      jumps[line * gemv.panels - 1] += kLine - gemv.panels * gemv.pitch;
  }

  INLINE void start_round() { next_ = jumps_; }
  INLINE void fetch() { __builtin_prefetch(std::exchange(at_, at_ + *next_++)); }

 private:
  static constexpr int kLead = 12 * 1024;  // bytes, of all together
  const char* at_;
  const ptrdiff_t *jumps_, *next_;
};

using GemvKernel = void (*)(const Gemv&);

// Null if there is none for such weights and so many rows.
GemvKernel choose_gemv(const Matrix& w, int rows);

}  // namespace OCTAVO_ISA
