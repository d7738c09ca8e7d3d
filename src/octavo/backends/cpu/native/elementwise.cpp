#include "elementwise.h"

#include <cmath>

namespace OCTAVO_ISA {
namespace {

// Calls f(row), with enough rows in a task to be worth a thread.
template <class F>
void each_row(Pool& pool, int rows, int width, const F& f) {
  pool.run(rows, ceil_div(1 << 15, width), f);
}

// Fills each row with f(row, column), a vector at a time.
template <class F>
void fill_rows(Pool& pool, int rows, Rows out, const F& f) {
  each_row(pool, rows, out.width, [&](int row) {
    for (int i = 0; i < out.width; i += kLanes) store(out.row(row) + i, f(row, i));
    out.clear_padding(row);
  });
}

}  // namespace

void map(Pool& pool, int rows, Arithmetic kind, Rows x, Rows y, float constant, Rows out) {
  fill_rows(pool, rows, out, [=](int row, int i) {
    const Vec a = load(x.row(row) + i);
    const Vec b = y.width == 1 ? splat(*y.row(row)) : load(y.row(row) + i);
    if (kind == Arithmetic::kAdd) return a + b;
    if (kind == Arithmetic::kMul) return a * b;
    if (kind == Arithmetic::kSigmoidGate) return a * sigmoid(b);
    return kind == Arithmetic::kScale ? a * constant : softcap(a, constant);
  });
}

void activate(Pool& pool, int rows, Activation activation, Rows x, Rows out) {
  fill_rows(pool, rows, out, [=](int row, int i) {
    const Vec y = activate(activation, load(x.row(row) + i));
    if (x.width == out.width) return y;
    float gated[kLanes] = {};  // a whole vector could reach past the row
    std::copy_n(x.row(row) + out.width + i, std::min(kLanes, out.width - i), gated);
    return y * load(gated + 0);
  });
}

void concat(Pool& pool, int rows, std::span<const Piece> pieces, Rows out) {
  each_row(pool, rows, out.width, [=](int row) {
    float* to = out.row(row);
    for (const Piece& piece : pieces)
      to = std::copy_n(piece.rows.row(row) + piece.start, piece.count, to);
    out.clear_padding(row);
  });
}

void mean_square(Pool& pool, int rows, Rows x, float share, Rows out) {
  each_row(pool, rows, x.width, [=](int row) {
    Vec squares{};
    for (int i = 0; i < x.width; i += kLanes)
      squares = fma(load(x.row(row) + i), load(x.row(row) + i), squares);
    *out.row(row) = sum_of(squares) / x.width * share;
    out.clear_padding(row);
  });
}

void rope(Pool& pool, int rows, Rows x, const Rope& rope, int head_size, Rows out) {
  each_row(pool, rows, x.width, [=](int row) {
    std::copy_n(x.row(row), x.stride, out.row(row));
    for (int at = 0; at < x.width; at += head_size) rope.apply(row, out.row(row) + at);
  });
}

void scale_by_position(Pool& pool, std::span<const int> positions, Rows x, float beta, int period,
                       Rows out) {
  each_row(pool, int(positions.size()), x.width, [=](int row) {
    const float factor = 1 + beta * std::log(float(1 + positions[row] / period));
    for (int i = 0; i < x.stride; i += kLanes)
      store(out.row(row) + i, load(x.row(row) + i) * factor);
  });
}

void convert(Pool& pool, int rows, Rows x, Operand out) {
  pool.run(rows, 4 * kRows, [=](int row) {  // whole tiles, so that threads share no cache line
    for (int i = 0; i < round_up(x.width, kSide); i += kLanes)
      out.put(out.at(row, i), load(x.row(row) + i));
  });
}

void convert(Pool& pool, int rows, Operand x, Rows out) {
  fill_rows(pool, rows, out, [=](int row, int i) { return x.get(x.at(row, i)); });
}

}  // namespace OCTAVO_ISA
