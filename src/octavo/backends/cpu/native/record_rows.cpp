// Records the operations that take each row by itself: embeddings, norms and what was not fused.
#include "program.h"

namespace OCTAVO_ISA {

void Program::embed(Matrix tokens, Rows out, int first, std::optional<int> vocab,
                    const Site* site) {
  require(head_.kernels.empty(), "embed needs every row");
  require(tokens.inputs == out.width && !tokens.gated, "an embedding's shapes do not match");
  require(first >= 0, "a token is not in the vocabulary");
  vocab_ = std::min(vocab_, vocab.value_or(tokens.outputs));
  require(!site || site->panels * kPanel == out.stride, "an adapter's shapes do not match");
  if (site) check(*site, site->format.plain().encoding, tokens.outputs);
  record({out.capacity}, [=, this] {
    const Lora* lora = site ? lora_.shrink(pool_, *site, step_.tokens, first) : nullptr;
    OCTAVO_ISA::embed(pool_, step_.tokens, tokens, first, out, lora);
  });
}

void Program::embed_positions(Matrix positions, Rows out) {
  require(head_.kernels.empty(), "embed needs every row");
  require(positions.inputs == out.width && !positions.gated, "an embedding's shapes do not match");
  positions_ = std::min(positions_, positions.outputs);
  record({out.capacity},
         [=, this] { OCTAVO_ISA::embed(pool_, step_.positions, positions, 0, out); });
}

void Program::embed_types(Matrix types, Rows out) {
  require(head_.kernels.empty(), "embed needs every row");
  require(types.inputs == out.width && !types.gated, "an embedding's shapes do not match");
  types_ = types_ ? std::min(types_, types.outputs) : types.outputs;
  record({out.capacity}, [=, this] { OCTAVO_ISA::embed(pool_, step_.token_types, types, 0, out); });
}

void Program::input(Rows out) {
  require(head_.kernels.empty(), "an input needs every row");
  require(!input_width_ || input_width_ == out.width, "rows differ in width");
  input_width_ = out.width;
  record({out.capacity}, [=, this] {
    const int given = step_.inputs.empty() ? 0 : out.width;
    for (int row = 0; row < rows_; ++row) {
      float* end = std::copy_n(step_.inputs.data() + size_t(row) * given, given, out.row(row));
      std::fill(end, out.row(row + 1), 0.0f);
    }
  });
}

void Program::norm(Rows x, Vector weight, Vector bias, float epsilon, Operand out,
                   std::optional<Rows> copy) {
  require(x.width == out.width && copy.value_or(x).width == x.width && out.floating(),
          "a norm's shapes do not match");
  const Norm norm{checked(weight, x.stride, false), checked(bias, x.stride), x.width, epsilon, {}};
  record({x.capacity, out.capacity, copy.value_or(x).capacity},
         [=, this] { OCTAVO_ISA::norm(pool_, rows_, x, norm, out, copy.value_or(Rows{})); });
}

void Program::norm(Rows x, Vector weight, Vector bias, float epsilon, Rows out, int size,
                   std::optional<Rows> mean_squares) {
  require(x.width == out.width && size > 0 && x.width % size == 0, "a norm's shapes do not match");
  const int padded = round_up(size, kSide);
  const Norm norm{checked(weight, padded, false), checked(bias, padded), size, epsilon,
                  mean_squares.value_or(Rows{})};
  record({x.capacity, out.capacity, mean_squares.value_or(x).capacity},
         [=, this] { OCTAVO_ISA::norm(pool_, rows_, x, norm, out); });
}

void Program::scale_columns(Rows x, Vector weight, Rows out) {
  auto* row = const_cast<float*>(checked(weight, x.stride, false));
  map(Arithmetic::kMul, x, {row, out.capacity, x.width, 0}, 0, out);
}

void Program::map(Arithmetic kind, Rows x, Rows y, float constant, Rows out) {
  require(x.width == out.width &&
              (y.width == out.width || (kind == Arithmetic::kSigmoidGate && y.width == 1)),
          "rows differ in width");
  record({x.capacity, y.capacity, out.capacity},
         [=, this] { OCTAVO_ISA::map(pool_, rows_, kind, x, y, constant, out); });
}

void Program::activate(Activation activation, Rows x, Rows out) {
  require(x.width == out.width || x.width == 2 * out.width, "rows differ in width");
  record({x.capacity, out.capacity},
         [=, this] { OCTAVO_ISA::activate(pool_, rows_, activation, x, out); });
}

void Program::concat(const std::vector<std::tuple<Rows, int, int>>& given, Rows out) {
  std::vector<Piece> pieces;
  int64_t width = 0;
  int capacity = out.capacity;
  for (auto [rows, start, count] : given) {
    require(start >= 0 && count >= 0 && count <= rows.width - start,
            "columns lie outside the rows");
    pieces.push_back({rows, start, count});
    width += count, capacity = std::min(capacity, rows.capacity);
  }
  require(width == out.width, "rows differ in width");
  record({capacity}, [=, this] { OCTAVO_ISA::concat(pool_, rows_, pieces, out); });
}

void Program::mean_square(Rows x, float share, Rows out) {
  record({x.capacity, out.capacity},
         [=, this] { OCTAVO_ISA::mean_square(pool_, rows_, x, share, out); });
}

template <class From, class To>
void Program::record_convert(From x, To out) {
  require(x.width == out.width, "rows differ in width");
  record({x.capacity, out.capacity}, [=, this] { OCTAVO_ISA::convert(pool_, rows_, x, out); });
}

void Program::convert(Rows x, Operand out) { record_convert(x, out); }
void Program::convert(Operand x, Rows out) { record_convert(x, out); }

}  // namespace OCTAVO_ISA
