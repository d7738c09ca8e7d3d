#include "activations.h"
#include "recurrence.h"

namespace OCTAVO_ISA {

void convolve(Pool& pool, const Batch& step, Rows x, const Convolution& c, States states,
              Rows out) {
  const int history = c.taps - 1;
  // The row at an offset in a segment, which may be one before it. Null stands for zeros.
  auto input = [&](const Segment& s, int offset) -> const float* {
    if (offset >= 0) return x.row(s.row + offset);
    if (s.start == 0) return nullptr;
    return reinterpret_cast<float*>(states.slot(s.source)) + (history + offset) * x.stride;
  };

  pool.run(int(step.tokens.size()), ceil_div(1 << 15, x.width), [&](int row) {
    const Segment& s = std::ranges::upper_bound(step.segments, row, {}, &Segment::row)[-1];
    thread_local Scratch zeros, pointers;
    const float** inputs = pointers.get<const float*>(c.taps);
    for (int tap = 0; tap < c.taps; ++tap) {
      const float* found = input(s, row - s.row - history + tap);
      inputs[tap] = found ? found : zeros.get<float>(x.stride);
    }
    for (int i = 0; i < x.stride; i += kLanes) {
      Vec y = c.bias ? load(c.bias + i) : Vec{};
      for (int tap = 0; tap < c.taps; ++tap)
        y = fma(load(inputs[tap] + i), load(c.weight + tap * x.stride + i), y);
      store(out.row(row) + i, c.silu ? activate(Activation::kSilu, y) : y);
    }
  });

  // The oldest row goes first, so that a history may move up within its slot.
  pool.run(int(step.segments.size()), [&](int index) {
    const Segment& s = step.segments[index];
    for (const auto& [count, slot] : s.saves) {
      float* to = reinterpret_cast<float*>(states.slot(slot));
      for (int offset = count - history; offset < count; ++offset, to += x.stride) {
        const float* from = input(s, offset);
        from ? std::memmove(to, from, x.stride * 4) : std::memset(to, 0, x.stride * 4);
      }
    }
  });
}

}  // namespace OCTAVO_ISA
