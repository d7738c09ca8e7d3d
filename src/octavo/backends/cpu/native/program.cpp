#include "program.h"

#include <stdexcept>

namespace OCTAVO_ISA {
namespace {

const float* checked(Vector vector, int size, bool optional = true) {
  require(vector.empty() ? optional : vector.size() >= size_t(size), "a vector is too short");
  return vector.empty() ? nullptr : vector.data();
}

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

void Program::embed_positions(Matrix positions, Rows out) {
  require(head_.kernels.empty(), "embed needs every row");
  require(positions.inputs == out.width && !positions.gated, "an embedding's shapes do not match");
  positions_ = std::min(positions_, positions.outputs);
  record({out.capacity},
         [=, this] { OCTAVO_ISA::embed(pool_, step_.positions, positions, 0, out); });
}

void Program::angles(std::vector<float> frequencies, float scale, Rows out) {
  require(head_.kernels.empty(), "angles need every row");
  require(size_t(out.width) == 2 * frequencies.size(), "angles need two columns a frequency");
  record({out.capacity}, [=, this] { OCTAVO_ISA::angles(pool_, step_, frequencies, scale, out); });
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

void Program::stage(Operand x, Matrix w, Operand out) {
  require(x.width == w.inputs && x.floating() && w.staged && x.data != out.data,
          "a matmul's shapes do not match");
  check_matmul(out, w, w.results());
  record({x.capacity, out.capacity}, [=, this] {
    pool_.run(rows_, 2 * kRows, [&](int row) { stage_row(x, row, w, out, row); });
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

void Program::attend(Rows qkv, Cache cache, float scale, std::optional<int> window, Vector q_norm,
                     Vector k_norm, float epsilon, std::optional<Rows> angles, bool selected_only,
                     Operand out, bool interleaved, float cap, Vector sinks, bool causal) {
  const int size = cache.head_size, kv_width = cache.heads * size,
            padded = cache.k.microtiles * kSide;
  require(head_.kernels.empty(), "attention needs every row");
  const bool writes = qkv.width != out.width;
  const int count = out.width / size, keys = (count + cache.heads) * cache.k.size;
  const bool plain = !cache.latent || (q_norm.empty() && k_norm.empty() && !angles && writes);
  require(plain && out.width % kv_width == 0 &&
              (!writes || qkv.width == keys + kv_width + out.width * cache.latent),
          "attention's shapes do not match");
  require(!angles || (angles->width <= size && angles->width % 2 == 0),
          "angles do not match the head size");
  encoder_ |= !causal;
  require(window.value_or(1) > 0, "a window must hold a token");
  require(block_size_ == 0 || block_size_ == cache.block_size, "caches differ in block size");
  block_size_ = cache.block_size, blocks_ = std::min(blocks_, cache.blocks);
  tables_ = std::max(tables_, cache.table + 1);
  const Heads heads{qkv,
                    count,
                    cache.heads * writes,
                    cache.k.size,
                    size,
                    checked(q_norm, padded),
                    checked(k_norm, padded),
                    epsilon,
                    {angles.value_or(Rows{}), interleaved}};
  const size_t watched_at = std::exchange(watched_width_, watched_width_ + qkv.width * writes);
  const float* sink = checked(sinks, heads.query_heads);
  const int seen = window.value_or(std::numeric_limits<int>::max());
  record({qkv.capacity, out.capacity, angles.value_or(qkv).capacity}, [=, this] {
    if (writes && !step_.watched.empty()) watch(heads, rows_, &step_.watched[watched_at * rows_]);
    OCTAVO_ISA::attend(pool_, step_, heads, cache, scale, cap, sink, seen, causal, selected_only,
                       out);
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

void Program::convolve(Rows x, Vector weight, int taps, Vector bias, bool silu, States states,
                       Rows out) {
  require(head_.kernels.empty(), "a convolution needs every row");
  require(x.width == out.width && x.data != out.data && taps > 1 &&
              weight.size() == size_t(taps) * x.stride &&
              states.bytes >= size_t(taps - 1) * x.stride * sizeof(float),
          "a convolution's shapes do not match");
  const Convolution convolution{weight.data(), checked(bias, x.stride), taps, silu};
  slots_ = std::min(slots_, states.slots);
  record({x.capacity, out.capacity},
         [=, this] { OCTAVO_ISA::convolve(pool_, step_, x, convolution, states, out); });
}

void Program::recur(Rows qkv, Rows gates, Recurrence r, Vector a_log, Vector dt_bias, Vector skip,
                    States states, Rows out) {
  require(head_.kernels.empty(), "a recurrence needs every row");
  require(std::min({r.heads, r.key_heads, r.key_size, r.value_size}) > 0 &&
              r.heads % r.key_heads == 0 && out.width == int64_t(r.heads) * r.value_size &&
              qkv.width == 2 * int64_t(r.key_heads) * r.key_size + out.width &&
              gates.width == r.heads << skip.empty() && r.dtype <= Encoding::kFloat16 &&
              states.bytes >= r.bytes(),
          "a recurrence's shapes do not match");
  r.a_log = checked(a_log, r.heads, false), r.dt_bias = checked(dt_bias, r.heads, false);
  r.skip = checked(skip, r.heads);
  slots_ = std::min(slots_, states.slots);
  record({qkv.capacity, gates.capacity, out.capacity},
         [=, this] { OCTAVO_ISA::recur(pool_, step_, qkv, gates, r, states, out); });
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

void Program::rope(Rows x, Rows angles, bool interleaved, int head_size, Rows out) {
  require(head_.kernels.empty(), "RoPE needs every row");
  require(x.width == out.width && angles.width <= head_size && x.width % head_size == 0,
          "angles do not match the head size");
  record({x.capacity, angles.capacity, out.capacity},
         [=, this] { OCTAVO_ISA::rope(pool_, rows_, x, {angles, interleaved}, head_size, out); });
}

void Program::scale_by_position(Rows x, float beta, int period, Rows out) {
  require(head_.kernels.empty(), "positions need every row");
  require(x.width == out.width && period > 0, "rows differ in width, or the period is empty");
  record({x.capacity, out.capacity}, [=, this] {
    OCTAVO_ISA::scale_by_position(pool_, step_.positions, x, beta, period, out);
  });
}

template <class From, class To>
void Program::record_convert(From x, To out) {
  require(x.width == out.width, "rows differ in width");
  record({x.capacity, out.capacity}, [=, this] { OCTAVO_ISA::convert(pool_, rows_, x, out); });
}

void Program::convert(Rows x, Operand out) { record_convert(x, out); }
void Program::convert(Operand x, Rows out) { record_convert(x, out); }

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
