#include "latent.h"

namespace OCTAVO_ISA {
namespace {

// Interleaving the two halves of a square rotates the bits of its indices by one, so a round for
// each bit of a row's number transposes it. Paired, it is 8 x 8 squares of 2 x 2.
template <bool Paired>
void transpose_microtile(const char* from, char* to) {
  constexpr int kCount = kSide * kParts >> Paired;
  Bits x[kCount], next[kCount];
  for (int i = 0; i < kCount; ++i) {
    x[i] = load<Bits>(from + i * sizeof(Bits));
    if constexpr (Paired) {
      const Bits other = Bits(swapped<1>(Vec(x[i])));
      x[i] = lane_numbers() & 1 ? other >> 16 | (x[i] & 0xffff0000) : (x[i] & 0xffff) | other << 16;
    }
  }
  UNROLLED (int round = 0; round < 4 - Paired; ++round) {
    UNROLLED (int i = 0; i < kCount / 2; ++i) {
      next[2 * i] = zip<1 + Paired, 0>(x[i], x[i + kCount / 2]);
      next[2 * i + 1] = zip<1 + Paired, 1>(x[i], x[i + kCount / 2]);
    }
    UNROLLED (int i = 0; i < kCount; ++i) x[i] = next[i];
  }
  UNROLLED (int i = 0; i < kCount; ++i) store(to + i * sizeof(Bits), x[i]);
}

}  // namespace

void transpose(bool paired, const char* from, int pitch, int microtiles, char* to) {
  const auto each = paired ? transpose_microtile<kHasPairs> : transpose_microtile<false>;
  const int bytes = kSide * kSide * (paired ? 2 : 4);
  for (int i = 0; i < microtiles; ++i) each(from + i * pitch, to + i * bytes);
}

void multiply_heads(Pool& pool, int rows, Rows x, std::span<const Matrix> matrices, Rows out) {
  if (!rows) return;
  const int heads = int(matrices.size()), block = block_rows(rows), blocks = ceil_div(rows, block);
  pool.run(heads * blocks, [&](int index) {
    const int head = index / blocks, top = index % blocks * block;
    const Matrix& w = matrices[head];
    const int count = std::min(block, rows - top), padded = round_up(w.inputs, kSide);
    const size_t room = Operand::room(count, w.inputs);
    thread_local Scratch operands, sums, line;
    const Operand plain{operands.get<char>(2 * room), count, w.inputs,
                        w.fixed() ? Encoding::kFloat32 : w.compute};
    const Operand fixed{plain.data + room, count, w.inputs, Encoding::kInt16};
    const int stride = w.panels() * kPanel;
    const Rows own{sums.get<float>(size_t(count) * stride), count, w.outputs, stride};
    float* values = line.get<float>(padded);
    for (int row = 0; row < count; ++row) {
      const float* from = x.row(top + row) + head * w.inputs;
      std::fill(std::copy_n(from, w.inputs, values), values + padded, 0.0f);
      plain.write(row, 0, values, padded);
      plain.clear_padding(row);
      if (w.fixed()) stage_row(plain, row, w, fixed, row);
    }
    thread_local Pool alone(1);
    const Matmul matmul{count, w.fixed() ? fixed : plain, w, nullptr};
    each_task(alone, {&matmul, 1}, [&](int, MatmulTask task) { linear(matmul, task, own, false); });
    for (int row = 0; row < count; ++row) {
      std::copy_n(own.row(row), w.outputs, out.row(top + row) + head * w.outputs);
      if (head == 0) out.clear_padding(top + row);
    }
  });
}

}  // namespace OCTAVO_ISA
