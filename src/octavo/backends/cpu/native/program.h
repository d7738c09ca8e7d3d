// A model's step, recorded once as a list of kernels on fixed buffers and replayed for each batch.
//
// All input is checked here: shapes are checked when an operation is recorded, and token, block and
// row numbers when a batch comes. Kernels check nothing. Failures throw std::invalid_argument.
#pragma once

#include <functional>
#include <mutex>
#include <span>

#include "attention.h"
#include "elementwise.h"
#include "experts.h"
#include "latent.h"
#include "recurrence.h"
#include "rows.h"
#include "sampling.h"

namespace OCTAVO_ISA {

using Vector = std::span<const float>;  // empty if absent

void require(bool condition, const char* problem);
// A vector's values, once it is known to have so many. Null if it is absent, and may be.
const float* checked(Vector vector, int size, bool optional = true);
inline bool within(int value, int size) { return 0 <= value && value < size; }

class Program {
 public:
  explicit Program(int threads);

  void fill(const Matrix& matrix, int first, int count, std::span<const char> rows);
  void fill(const Matrix& matrix, int first, int count, std::span<const int8_t> codes,
            Vector scales, std::span<const int8_t> zeros);

  // The table holds a share of the vocabulary, from token `first` on.
  void embed(Matrix tokens, Rows out, int first, std::optional<int> vocab, const Site* site);
  void embed_positions(Matrix positions, Rows out);
  void embed_types(Matrix types, Rows out);
  void input(Rows out);
  void angles(std::vector<float> frequencies, float scale, Rows out);
  // `copy` gets the result too.
  void norm(Rows x, Vector weight, Vector bias, float epsilon, Operand out,
            std::optional<Rows> copy);
  // Each `size` columns are normed apart.
  void norm(Rows x, Vector weight, Vector bias, float epsilon, Rows out, int size,
            std::optional<Rows> mean_squares);
  void stage(Operand x, Matrix w, Operand out);
  // For the matmul that is recorded next. `x` is its input before any `stage`.
  void adapt(Operand x, const Site* site);
  void linear(Operand x, Matrix w, Vector bias, Rows out, bool add);
  void expand(Operand x, Matrix w, Vector bias, Activation activation, Operand out);
  void attend(Rows qkv, Cache cache, float scale, std::optional<int> window, Vector q_norm,
              Vector k_norm, float epsilon, std::optional<Rows> angles, bool selected_only,
              Operand out, bool interleaved, float cap, Vector sinks, bool causal);
  void multiply_heads(Rows x, std::vector<Matrix> matrices, Rows out);
  void convolve(Rows x, Vector weight, int taps, Vector bias, bool silu, States states, Rows out);
  void recur(Rows qkv, Rows gates, Recurrence shape, Vector a_log, Vector dt_bias, Vector skip,
             States states, Rows out);
  void route(Rows logits, Router router, Vector bias, Vector expert_scales, Rows out);
  // Biases lie end to end, each padded as a matmul's.
  void mix(Operand x, Rows routes, std::vector<Matrix> up, Vector up_bias, Gate gate,
           std::vector<Matrix> down, Vector down_bias, Rows results, Rows out);

  void map(Arithmetic kind, Rows x, Rows y, float constant, Rows out);
  void scale_columns(Rows x, Vector weight, Rows out);
  void activate(Activation activation, Rows x, Rows out);
  void concat(const std::vector<std::tuple<Rows, int, int>>& pieces, Rows out);
  void mean_square(Rows x, float share, Rows out);
  void rope(Rows x, Rows angles, bool interleaved, int head_size, Rows out);
  void scale_by_position(Rows x, float beta, int period, Rows out);
  void convert(Rows x, Operand out);
  void convert(Operand x, Rows out);

  void call(std::function<void(int rows)> function);
  // What is recorded from the first of these on runs for the selected rows only, a buffer at a
  // time.
  void select(Rows x, Rows out);
  void select(Operand x, Operand out);
  // These are the hidden states. What follows runs only for the rows whose logits are wanted.
  void hidden(Rows x);
  void hidden(Operand x);
  void sample(Rows logits);

  // Calls `poll` between kernels, a few times a second. It may throw, to abandon a long step.
  std::vector<SamplerOutput> run(Batch step, const std::vector<LogitsRequest>& logits_requests,
                                 void (*poll)());

 private:
  void record(std::initializer_list<int> capacities, std::function<void()> kernel);
  template <class F>
  void record_matmul(Operand x, Matrix w, Vector bias, int capacity, F task);
  template <class Buffer>
  void record_select(Buffer x, Buffer out);
  template <class From, class To>
  void record_convert(From x, To out);
  void record_hidden(int width, std::function<void(int row, float* to)> read);
  void check(const Site& site, Encoding input, int inputs);
  void check(Batch& step) const;
  void check(const LogitsRequest& wanted, int rows) const;

  struct Stage {
    std::vector<std::function<void()>> kernels;
    int capacity = std::numeric_limits<int>::max();
  };

  Pool pool_;
  std::mutex running_;
  Stage body_, head_;
  std::optional<Rows> logits_;
  int vocab_ = std::numeric_limits<int>::max(), positions_ = 1 << 30;
  int blocks_ = std::numeric_limits<int>::max(), block_size_ = 0, tables_ = 0;
  int slots_ = std::numeric_limits<int>::max();
  int types_ = 0, input_width_ = 0, adapters_ = std::numeric_limits<int>::max();
  bool encoder_ = false;
  size_t watched_width_ = 0;
  size_t before_logits_ = 0;  // how many of the head's kernels give the hidden states
  int hidden_width_ = 0;
  std::function<void(int row, float* to)> read_hidden_;
  const Site* next_site_ = nullptr;
  // What the kernels that are running work on.
  Batch step_;
  std::vector<int> selected_;
  int rows_ = 0;
  Lora lora_;
  const Lora* shrunk_ = nullptr;
};

}  // namespace OCTAVO_ISA
