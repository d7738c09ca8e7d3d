#include "fixed.h"

namespace OCTAVO_ISA {

void stage(Pool& pool, int rows, Operand x, const Matrix& w, Operand out) {
  const int inputs = round_up(w.inputs, kSide), width = w.depth() * kSide;
  const int slice = w.slice_depth() * kSide;
  pool.run(rows, kRows, [=](int row) {
    thread_local Scratch scratch;
    float *values = scratch.get<float>(inputs + 1 + width), *ordered = values + inputs + 1;
    const char* from = x.at(row, 0);
    for (int i = 0; i < inputs; i += kSide, from += x.square_bytes())
      for (int j = 0; j < kSide; j += kLanes) store(values + i + j, x.get(from, j));
    if (w.order) {
      for (int i = 0; i < width; ++i)
        ordered[i] = i < w.width && w.order[i] >= 0 ? values[w.order[i]] : 0;
      values = ordered;
    } else {
      std::fill(values + w.inputs, values + inputs, 0.0f);
    }
    if (!w.fixed) return out.write(row, 0, values, width);

    char* to = out.at(row, 0);
    for (int start = 0; start < width; start += slice) {
      const int stop = std::min(width, start + slice);
      const float unit = out.units(start / slice)[row] = fixed_unit(values + start, stop - start);
      const float inverse = unit > 0 ? 1 / unit : 0;
      for (int i = start; i < stop; i += kSide, to += out.square_bytes())
        for (int j = 0; j < kSide; j += kLanes)
          store(to + 2 * j, to_fixed(load(values + i + j) * inverse));
    }
  });
}

}  // namespace OCTAVO_ISA
