// Matmuls with packed weights.
#pragma once

#include <span>

#include "activations.h"
#include "gemv.h"
#include "lora.h"
#include "partition.h"

namespace OCTAVO_ISA {

struct Matmul {
  int rows;
  Operand x;
  Matrix w;
  const float* bias;  // null, or padded to whole panels; a gated one is two halves, padded to 16
  const Lora* lora = nullptr;  // once it has shrunk `x`
};

// `Activate` of spec/ops.py. A limit of 0 is none.
struct Gate {
  Activation activation;
  float limit;
};

// A thread's room for the sums of its task.
float* task_sums(size_t count);

// Copies a row into the form that `w` multiplies: in its order, and of its type.
void stage_row(Operand x, int from, const Matrix& w, Operand out, int row);

void linear(const Matmul& matmul, MatmulTask task, Rows out, bool add);
void expand(const Matmul& matmul, MatmulTask task, Gate gate, Operand out);

// Shares some matmuls among the threads, and calls f(index of a matmul, task).
template <class F>
void each_task(Pool& pool, std::span<const Matmul> matmuls, const F& f) {
  const int count = int(matmuls.size()), threads = ceil_div(pool.threads(), count);
  auto parts = [&](int i) {
    const Matmul& m = matmuls[i];
    return partition(m.rows, m.w.panels(), m.w.panel_bytes(), threads, choose_gemv(m.w, m.rows));
  };
  if (count == 1) {
    const MatmulPartition own = parts(0);
    return pool.run(own.count(), [&](int task) { f(0, own.task(task)); });
  }
  std::vector<std::pair<int, MatmulTask>> tasks;
  for (int i = 0; i < count; ++i) {
    const MatmulPartition own = parts(i);
    for (int task = 0; task < own.count(); ++task) tasks.emplace_back(i, own.task(task));
  }
  pool.run(int(tasks.size()), [&](int i) { f(tasks[i].first, tasks[i].second); });
}

}  // namespace OCTAVO_ISA
