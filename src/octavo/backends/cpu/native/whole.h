// An encoder's attention on AMX, for a sequence so short that a head's keys and values stay in the
// level 1 and 2 caches. They never go to the paged cache, and a softmax is taken in one piece.
#pragma once

#include "heads.h"
#include "partition.h"
#include "pool.h"

namespace OCTAVO_ISA {

constexpr int kLongestWhole = 512;  // tokens

// Heads are multiples of 32 wide, and `out` is bfloat16.
void attend_whole(Pool& pool, const Batch& step, std::span<const Segment*> segments,
                  const Heads& heads, const AttentionShape& shape, float scale, Operand out);

}  // namespace OCTAVO_ISA
