// A program's making: its weights, its list of kernels, and the rows that it gives out.
#include "program.h"

#include <stdexcept>

namespace OCTAVO_ISA {
namespace {

void check_rows(const Matrix& matrix, int first, int count) {
  require(first >= 0 && count >= 0 && count <= matrix.outputs - first,
          "rows lie outside the matrix");
}

int checked_threads(int threads) {
  require(threads > 0, "at least one thread is needed");
  return threads;
}

}  // namespace

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

const float* checked(Vector vector, int size, bool optional) {
  require(vector.empty() ? optional : vector.size() >= size_t(size), "a vector is too short");
  return vector.empty() ? nullptr : vector.data();
}

Program::Program(int threads) : pool_(checked_threads(threads)) {}

void Program::fill(const Matrix& matrix, int first, int count, std::span<const char> rows) {
  check_rows(matrix, first, count);
  require(!matrix.run &&
              rows.size() == size_t(count) * matrix.inputs * value_bits(matrix.format.encoding) / 8,
          "rows do not have the matrix's width and type");
  std::lock_guard lock(running_);
  matrix.fill(pool_, first, count, rows.data());
}

void Program::fill(const Matrix& matrix, int first, int count, std::span<const int8_t> codes,
                   Vector scales, std::span<const int8_t> zeros) {
  check_rows(matrix, first, count);
  const size_t microtiles = size_t(count) * matrix.depth();
  require(matrix.run && codes.size() == microtiles * kSide &&
              scales.size() == microtiles / matrix.run &&
              zeros.size() == (matrix.zero_points ? scales.size() : 0),
          "rows do not have the matrix's width and type");
  std::lock_guard lock(running_);
  matrix.fill(pool_, first, count,
              QuantizedRows{codes.data(), scales.data(), zeros.empty() ? nullptr : zeros.data()});
}

void Program::record(std::initializer_list<int> capacities, std::function<void()> kernel) {
  std::lock_guard lock(running_);
  Stage& stage = head_.kernels.empty() ? body_ : head_;
  stage.capacity = std::min(stage.capacity, std::min(capacities));
  stage.kernels.push_back(std::move(kernel));
}

void Program::check(const Site& site, Encoding input, int inputs) {
  require(site.format.plain().encoding == input && site.inputs == inputs,
          "an adapter's shapes do not match");
  adapters_ = std::min(adapters_, int(site.slots.size()));
}

void Program::call(std::function<void(int rows)> function) {
  record({std::numeric_limits<int>::max()}, [=, this] { function(rows_); });
}

template <class Buffer>
void Program::record_select(Buffer x, Buffer out) {
  require(x.width == out.width && x.data != out.data,
          "select needs another buffer of the same width");
  std::lock_guard lock(running_);
  body_.capacity = std::min(body_.capacity, x.capacity);
  head_.capacity = std::min(head_.capacity, out.capacity);
  head_.kernels.push_back([=, this] { OCTAVO_ISA::select(pool_, selected_, x, out); });
}

void Program::select(Rows x, Rows out) { record_select(x, out); }

void Program::select(Operand x, Operand out) {
  require(x.type == out.type, "operands differ in type");
  record_select(x, out);
}

void Program::record_hidden(int width, std::function<void(int row, float* to)> read) {
  require(!head_.kernels.empty(), "rows must be selected before they are read");
  before_logits_ = head_.kernels.size(), hidden_width_ = width, read_hidden_ = std::move(read);
}

void Program::hidden(Rows x) {
  record_hidden(x.width, [=](int row, float* to) { std::copy_n(x.row(row), x.width, to); });
  head_.capacity = std::min(head_.capacity, x.capacity);
}

void Program::hidden(Operand x) {
  require(x.floating(), "hidden states are not integers");
  record_hidden(x.width, [=](int row, float* to) {
    for (int i = 0; i < x.width; i += kLanes) {
      const Vec values = x.get(x.at(row, i));
      std::memcpy(to + i, &values, std::min(kLanes, x.width - i) * sizeof(float));
    }
  });
  head_.capacity = std::min(head_.capacity, x.capacity);
}

void Program::sample(Rows logits) {
  require(!head_.kernels.empty(), "rows must be selected before they are sampled");
  head_.capacity = std::min(head_.capacity, logits.capacity);
  logits_ = logits;
}

}  // namespace OCTAVO_ISA
