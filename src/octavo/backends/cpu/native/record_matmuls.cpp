// Records matmuls, with their adapters, and experts.
#include "program.h"

namespace OCTAVO_ISA {
namespace {

void check_matmul(const Operand& x, const Matrix& w, int out_width) {
  require(!w.table && x.width == w.width && out_width == w.results(),
          "a matmul's shapes do not match");
  require(x.type == w.compute, "an operand was made for weights of another type");
}

Stack checked_stack(std::vector<Matrix> matrices, Vector biases, Encoding input) {
  const Matrix& w = matrices[0];
  auto form = [](const Matrix& m) {
    return std::tuple(m.outputs, m.inputs, m.width, m.gated, m.compute, m.staged);
  };
  require(std::ranges::all_of(matrices,
                              [&](const Matrix& m) { return !m.table && form(m) == form(w); }),
          "experts differ in shape or type");
  require(w.staged || w.compute == input, "an operand was made for weights of another type");
  const size_t pitch = biases.size() / matrices.size();
  checked(biases.first(biases.empty() ? 0 : std::max<size_t>(pitch, 1)), w.panels() * kPanel);
  return {std::move(matrices), biases.empty() ? nullptr : biases.data(), pitch};
}

}  // namespace

void Program::stage(Operand x, Matrix w, Operand out) {
  require(x.width == w.inputs && x.floating() && w.staged && x.data != out.data,
          "a matmul's shapes do not match");
  check_matmul(out, w, w.results());
  record({x.capacity, out.capacity}, [=, this] {
    // A row has a line here and there in its tile, so each fetches a share of the next tile.
    const int share = x.chunks() * x.chunk_bytes();
    const int grain = kRows * std::clamp(rows_ / (8 * kRows * pool_.threads()), 2, 8);
    pool_.run(rows_, grain, [&](int row) {
      if (row % grain + kRows < grain && row + kRows < rows_)
        prefetch<2>(x.data + size_t(row + kRows) * share, share);
      stage_row(x, row, w, out, row);
    });
  });
}

void Program::adapt(Operand x, const Site* site) {
  check(*site, x.type, x.width);
  next_site_ = site;
  record({x.capacity}, [=, this] { shrunk_ = lora_.shrink(pool_, *site, x); });
}

template <class F>
void Program::record_matmul(Operand x, Matrix w, Vector bias, int capacity, F task) {
  const float* b = checked(bias, w.panels() * kPanel);
  const Site* site = std::exchange(next_site_, nullptr);
  require(!site || (site->panels == w.panels() &&
                    (site->format.paired || w.compute != Encoding::kBfloat16)),
          "an adapter's shapes do not match");
  record({x.capacity, capacity}, [=, this] {
    const Matmul matmul{rows_, x, w, b, site ? shrunk_ : nullptr};
    if (rows_) each_task(pool_, {&matmul, 1}, [&](int, MatmulTask own) { task(matmul, own); });
  });
}

void Program::linear(Operand x, Matrix w, Vector bias, Rows out, bool add) {
  check_matmul(x, w, out.width);
  require(!w.gated, "only expand takes a gated matrix");
  record_matmul(x, w, bias, out.capacity, [=](const Matmul& matmul, MatmulTask task) {
    OCTAVO_ISA::linear(matmul, task, out, add);
  });
}

void Program::expand(Operand x, Matrix w, Vector bias, Activation activation, Operand out) {
  check_matmul(x, w, out.width);
  record_matmul(x, w, bias, out.capacity, [=](const Matmul& matmul, MatmulTask task) {
    OCTAVO_ISA::expand(matmul, task, {activation, 0}, out);
  });
}

void Program::multiply_heads(Rows x, std::vector<Matrix> matrices, Rows out) {
  const int64_t heads = matrices.size();
  require(heads && x.width == heads * matrices[0].inputs && !matrices[0].run &&
              out.width == heads * matrices[0].outputs && !matrices[0].gated,
          "a matmul's shapes do not match");
  const Stack stack = checked_stack(matrices, {}, matrices[0].compute);
  record({x.capacity, out.capacity},
         [=, this] { OCTAVO_ISA::multiply_heads(pool_, rows_, x, stack.matrices, out); });
}

void Program::route(Rows logits, Router router, Vector bias, Vector expert_scales, Rows out) {
  const int count = logits.width;
  require(count <= kMostExperts && within(router.top_groups - 1, router.groups) &&
              count % router.groups == 0 && out.width % 2 == 0 &&
              out.width / 2 <= count / router.groups * router.top_groups,
          "a router's shapes do not match");
  router.bias = checked(bias, count), router.expert_scales = checked(expert_scales, count);
  record({logits.capacity, out.capacity},
         [=, this] { OCTAVO_ISA::route(pool_, rows_, logits, router, out); });
}

void Program::mix(Operand x, Rows routes, std::vector<Matrix> up, Vector up_bias, Gate gate,
                  std::vector<Matrix> down, Vector down_bias, Rows results, Rows out) {
  require(!up.empty() && up.size() == down.size() && routes.width % 2 == 0 && x.floating() &&
              up[0].inputs == x.width && up[0].results() == down[0].inputs && !down[0].gated &&
              down[0].outputs == out.width && results.width == out.width,
          "the experts' shapes do not match");
  const Experts experts{checked_stack(std::move(up), up_bias, x.type),
                        checked_stack(std::move(down), down_bias, x.type), gate};
  record({x.capacity, routes.capacity, results.capacity / (routes.width / 2), out.capacity},
         [=, this] { OCTAVO_ISA::mix(pool_, rows_, x, routes, experts, results, out); });
}

}  // namespace OCTAVO_ISA
