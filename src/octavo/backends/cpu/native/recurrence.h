// The recurrent layers' two operations. Both take a segment token by token, in one order of sums,
// so a state's bits do not depend on where a sequence was cut.
#pragma once

#include "batch.h"
#include "pool.h"
#include "tile.h"

namespace OCTAVO_ISA {

// One operation's share of each slot.
struct States {
  char* data;
  size_t bytes, stride;
  int slots;

  char* slot(int index) const { return data + index * stride; }
};

// Its state is the last inputs. They, and each tap's weights, are padded as rows are.
struct Convolution {
  const float *weight, *bias;  // the bias may be null
  int taps;
  bool silu;
};

void convolve(Pool& pool, const Batch& step, Rows x, const Convolution& convolution, States states,
              Rows out);

// `Recurrence` of spec/ops.py. A head's state is cut into strips of two vectors, which do not
// depend on each other and fit a level 1 cache: [head][strip][key channel][value channel].
struct Recurrence {
  int heads, key_heads, key_size, value_size;
  const float *a_log, *dt_bias, *skip;  // null for the delta rule
  Encoding dtype;                       // to which the state is rounded after every token

  int padded_values() const { return round_up(value_size, 2 * kSide); }
  size_t bytes() const {
    return size_t(heads) * padded_values() * key_size * value_bits(dtype) / 8;
  }
};

void recur(Pool& pool, const Batch& step, Rows qkv, Rows gates, const Recurrence& recurrence,
           States states, Rows out);

}  // namespace OCTAVO_ISA
