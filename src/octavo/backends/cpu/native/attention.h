// Ragged paged attention: one path for prefill, decode, chunks and prefix hits.
#pragma once

#include "cache.h"

namespace OCTAVO_ISA {

// First writes any keys and values that `heads` has to the cache. A `cap` of 0 is none, and `sinks`
// may be null.
void attend(Pool& pool, const Batch& step, const Heads& heads, const Cache& cache, float scale,
            float cap, const float* sinks, int window, bool causal, bool selected_only,
            Operand out);

}  // namespace OCTAVO_ISA
