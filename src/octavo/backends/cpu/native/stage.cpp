// Turns activations into the operand that a matrix takes. read(depth) gives a vector of a row.
#include "bytes.h"
#include "fixed.h"
#include "matmul.h"

namespace OCTAVO_ISA {
namespace {

template <class Read>
INLINE void put_fixed(const Matrix& w, int row, Operand out, Read read) {
  const int depth = w.depth(), slice = w.slice_depth();
  char* to = out.at(row, 0);
  for (int start = 0; start < depth; start += slice) {
    const int count = std::min(slice, depth - start);
    const float unit = fixed_unit(
        count, [=](int microtile, int at) { return read((start + microtile) * kSide + at); });
    out.units(start / slice)[row] = unit;
    const float inverse = unit > 0 ? 1 / unit : 0;
    for (int microtile = start; microtile < start + count; ++microtile, to += kRows * kSide * 2)
      UNROLLED (int at = 0; at < kSide; at += kLanes)
        store(to + 2 * at, to_fixed(read(microtile * kSide + at) * inverse));
  }
}

template <class Read>
INLINE void put_row(const Matrix& w, int row, Operand out, Read read) {
  if (w.fixed()) return put_fixed(w, row, out, read);
  if (w.in_bytes()) {
    ByteGroup* group = ByteGroup::of(out, row, 0);
    const int offset = code_offset(w.format.encoding);
    for (int start = 0, end = w.depth() * kSide; start < end; start += kByteGroup, ++group)
      group->fill(row % kRows, offset, [=](int at) { return read(start + at); });
    return;
  }
  for (int i = 0; i < w.width; i += kSide)
    UNROLLED (int at = i; at < i + kSide; at += kLanes) out.put(out.at(row, at), read(at));
  out.clear_padding(row);
}

}  // namespace

void stage_row(Operand x, int from, const Matrix& w, Operand out, int row) {
  if (!w.staged) return out.copy(row, x, from);
  if (!kHasPairs) x.type = Encoding::kFloat32;  // as it is: this tells the compiler
  auto read = [=](int depth) { return x.get(x.at(from, depth)); };
  if (!w.order) return put_row(w, row, out, read);

  thread_local Scratch scratch;
  const int inputs = round_up(w.inputs, kSide), width = w.depth() * kSide;
  float *values = scratch.get<float>(inputs + width), *ordered = values + inputs;
  for (int i = 0; i < inputs; i += kLanes) store(values + i, read(i));
  for (int i = 0; i < width; ++i)
    ordered[i] = i < w.width && w.order[i] >= 0 ? values[w.order[i]] : 0;
  put_row(w, row, out, [=](int depth) { return load(ordered + depth); });
}

}  // namespace OCTAVO_ISA
