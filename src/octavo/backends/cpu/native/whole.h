// An encoder's attention, for a sequence so short that a head's keys and values stay in the level 1
// and 2 caches. They never go to the paged cache, and a softmax is taken in one piece.
#pragma once

#include "heads.h"
#include "partition.h"
#include "pool.h"

namespace OCTAVO_ISA {

constexpr int kLongestWhole = 512;  // tokens

// It multiplies floats, or bfloat16 on AMX, and a head must fill the chunks of `out`.
inline bool can_attend_whole(const Heads& heads, Operand out) {
  return (out.on_amx() || !out.paired()) && heads.size % (kSide << out.on_amx()) == 0;
}

void attend_whole(Pool& pool, const Batch& step, std::span<const Segment*> segments,
                  const Heads& heads, const AttentionShape& shape, float scale, Operand out);

}  // namespace OCTAVO_ISA
