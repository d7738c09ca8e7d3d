#include "fixed.h"

namespace OCTAVO_ISA {
namespace {

// Writes one row in fixed point. read(microtile, offset) gives a vector of it.
template <class Read>
INLINE void put_fixed(int depth, int slice, int row, Operand out, Read read) {
  char* to = out.at(row, 0);
  for (int start = 0; start < depth; start += slice) {
    const int count = std::min(slice, depth - start);
    const float unit =
        fixed_unit(count, [=](int microtile, int at) { return read(start + microtile, at); });
    out.units(start / slice)[row] = unit;
    const float inverse = unit > 0 ? 1 / unit : 0;
    for (int microtile = start; microtile < start + count; ++microtile, to += kRows * kSide * 2)
      UNROLLED (int at = 0; at < kSide; at += kLanes)
        store(to + 2 * at, to_fixed(read(microtile, at) * inverse));
  }
}

}  // namespace

void stage_row(Operand x, int from, const Matrix& w, Operand out, int row) {
  const int depth = w.depth(), slice = w.slice_depth(), pitch = x.microtile_bytes();
  if (!w.staged()) return out.copy(row, x, from);
  auto read = [=, start = x.at(from, 0)](int microtile, int at) {
    return x.get(start + microtile * pitch, at);
  };
  if (!w.order) return put_fixed(depth, slice, row, out, read);

  thread_local Scratch scratch;
  const int inputs = round_up(w.inputs, kSide);
  float *values = scratch.get<float>(inputs + depth * kSide), *ordered = values + inputs;
  for (int i = 0; i < inputs; i += kLanes) store(values + i, read(i / kSide, i % kSide));
  for (int i = 0; i < depth * kSide; ++i)
    ordered[i] = i < w.width && w.order[i] >= 0 ? values[w.order[i]] : 0;
  if (!w.fixed) return out.write(row, 0, ordered, depth * kSide);
  put_fixed(depth, slice, row, out,
            [=](int microtile, int at) { return load(ordered + microtile * kSide + at); });
}

}  // namespace OCTAVO_ISA
