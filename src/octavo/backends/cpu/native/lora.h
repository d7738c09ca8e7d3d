// LoRA. Before a matmul, `shrink` multiplies each row by its adapter's A. The matmul then adds the
// product with B to its sums, before it finishes them.
//
// Both factors are leaves: 16 columns, by as many steps as the depth has. B's columns are in the
// order of the matrix's panels. They must be finite, since AMX multiplies other rows' zeros by
// them.
#pragma once

#include <span>

#include "amx.h"
#include "matrix.h"

namespace OCTAVO_ISA {

constexpr int kNoAdapter = -1;

// One adapter at one site. With no sections, it adds nothing there.
struct Adapter {
  const char *a = nullptr, *b = nullptr;
  int sections = 0, rank = 0;      // A has `rank` columns for each section, and that is even
  std::vector<int8_t> section_of;  // each leaf of B, or -1 if it is all zeros

  bool adds_to(int panel) const {
    return sections && std::max(section_of[2 * panel], section_of[2 * panel + 1]) >= 0;
  }
  int leaves() const { return ceil_div(sections * rank, kSide); }
  int padded_rank() const { return round_up(rank, 2 * kSide); }
};

// A matmul's or a token table's slots.
struct Site {
  char* data;
  size_t slot_bytes;
  Format format;
  int inputs, panels;
  std::vector<Adapter> slots;

  size_t leaf_bytes(int depth) const { return size_t(depth) * 2 * value_bits(format.encoding); }
  size_t a_leaf_bytes() const { return leaf_bytes(round_up(inputs, 2 * kSide)); }
};

// The adapters of the rows that are running, and their products with the last site's A.
class Lora {
 public:
  // Neighbouring rows of one tile that have one adapter.
  struct Run {
    int start, stop, slot;
    const Adapter* adapter;
    char* products;  // [section][row of the tile][padded rank], on AMX zeros for other rows
  };

  void assign(std::span<const int> slots);  // of each row

  // Each returns itself, or null if no row has an adapter there.
  const Lora* shrink(Pool& pool, const Site& site, Operand x);
  const Lora* shrink(Pool& pool, const Site& site, std::span<const int> tokens, int first);

  // Writes what adapters add to a panel, as [row][kPanel], for the tile of rows that starts at
  // `top`. Returns a bit for each row that it wrote.
  unsigned expand(int top, int panel, float* out) const;

  // Brings a panel's B from memory, for the rows from `top` to `bottom`.
  void fetch(int top, int bottom, int panel) const;

#ifdef __AMX_BF16__
  // The same as `expand` but for rounding, for a tile of rows, into the tiles `Sums` and the next.
  template <int Sums, int Left>
  INLINE void expand_tile(int row, int panel) const {
    for (const Run& run : of_tiles(row, row + kRows)) {
      const Adapter& f = *run.adapter;
      if (!f.sections) continue;
      const int8_t* section = &f.section_of[2 * panel];
      const int pitch = 2 * f.padded_rank();
      const size_t leaf_bytes = size_t(f.rank) * kSide * 2;
      // Where the rank ends within a tile, the next leaf meets the products' padding.
      for (int at = 0; at < pitch; at += kLine) {
        const char* b = f.b + 2 * panel * leaf_bytes + at * kSide;
        auto left = [&](int half) { return run.products + section[half] * kRows * pitch + at; };
        if (section[0] >= 0) {
          load_tile<Left>(left(0), pitch), load_tile<6>(b, kLine);
          multiply_tiles<Sums, Left, 6>();
        }
        if (section[1] < 0) continue;
        if (section[1] != section[0]) load_tile<Left>(left(1), pitch);
        load_tile<7>(b + leaf_bytes, kLine), multiply_tiles<Sums + 1, Left, 7>();
      }
    }
  }
#endif

 private:
  template <class Multiply>
  const Lora* shrink_by(Pool& pool, const Site& site, Multiply multiply);

  std::span<const Run> of_tiles(int top, int bottom) const {
    return {runs_.data() + first_run_[top / kRows],
            runs_.data() + first_run_[ceil_div(bottom, kRows)]};
  }

  const Site* site_ = nullptr;
  std::vector<Run> runs_;
  std::vector<int> first_run_;  // of each tile, and of the one after the last
  std::vector<int> tasks_;      // the first run of each, and the end
  Scratch products_;
};

}  // namespace OCTAVO_ISA
