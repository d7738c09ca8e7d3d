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
  int adapter = -1;  // its slot
};

struct Batch {
  std::vector<int> tokens, positions;  // for each row
  std::vector<Segment> segments;
  std::vector<bool> selected;  // for each row, whether its logits or hidden states are wanted
  std::span<float> watched;  // if not empty, gets each layer's heads as [layer][row][head][channel]
  std::vector<int> token_types = {};   // for each row, or none if all are 0
  std::span<const float> inputs = {};  // rows, or none if all are zeros
  std::vector<int> hidden_rows = {};
  std::span<float> hidden = {};  // gets their hidden states
};

}  // namespace OCTAVO_ISA
