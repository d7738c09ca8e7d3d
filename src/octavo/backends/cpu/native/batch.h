// One step's batch, in the form that kernels read.
#pragma once

#include <span>
#include <vector>

namespace OCTAVO_ISA {

struct Segment {
  int row, start, length;  // its first row, that row's position, and how many rows it has
  std::vector<std::vector<int>> block_tables;  // one for each cache group
  // Its recurrent state comes from one slot, and goes to others after so many tokens each.
  int source = 0;
  std::vector<std::pair<int, int>> saves = {};
};

struct Batch {
  std::vector<int> tokens, positions;  // for each row
  std::vector<Segment> segments;
  std::vector<bool> selected;  // for each row, whether its logits are wanted
  std::span<float> watched;  // if not empty, gets each layer's heads as [layer][row][head][channel]
};

}  // namespace OCTAVO_ISA
