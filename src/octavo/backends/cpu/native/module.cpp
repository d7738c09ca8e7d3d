// The Python module. A program keeps the views that it was recorded with alive.
#include "buffers.h"

namespace OCTAVO_ISA {
namespace {

SamplingMetadata to_sampling_metadata(nb::handle object) {
  using PenaltyFields = std::tuple<float, float, float, std::vector<int>, int, int64_t>;
  auto [allowed, bias, penalties, temperature, min_p, top_k, top_p, uniform] =
      nb::cast<std::tuple<std::optional<nb::bytes>, std::vector<std::pair<int, float>>,
                          std::optional<PenaltyFields>, float, float, int, float, double>>(object);
  SamplingMetadata metadata{{}, std::move(bias), {}, temperature, min_p, top_k, top_p, uniform};
  if (allowed) metadata.allowed.emplace(allowed->c_str(), allowed->size());
  auto gather = [](auto&... fields) { return Penalties{std::move(fields)...}; };
  if (penalties) metadata.penalties = std::apply(gather, *penalties);
  return metadata;
}

std::vector<SamplerOutput> run(
    Program& program, std::vector<int> tokens,
    std::vector<std::tuple<int, int, std::vector<std::vector<int>>>> segments,
    const std::vector<std::tuple<int, nb::object, std::optional<int>>>& wanted,
    std::optional<Dense<float>> heads,
    std::vector<std::tuple<int, int, std::vector<std::pair<int, int>>>> states,
    std::vector<int> adapters, std::vector<int> token_types, std::optional<Floats> inputs,
    std::vector<int> hidden_rows, std::optional<Dense<float>> hidden) {
  Batch step{std::move(tokens), {}, {}, {}, {}};
  if (heads) step.watched = {heads->data(), heads->size()};
  require(states.empty() || states.size() == segments.size(), "states do not match the segments");
  require(adapters.empty() || adapters.size() == segments.size(),
          "adapters do not match the segments");
  states.resize(segments.size()), adapters.resize(segments.size(), kNoAdapter);
  step.token_types = std::move(token_types), step.inputs = view(inputs);
  step.hidden_rows = std::move(hidden_rows);
  if (hidden) step.hidden = {hidden->data(), hidden->size()};
  for (auto& [start, length, tables] : segments) {
    auto& [source, target, saves] = states[step.segments.size()];
    saves.emplace_back(length, target);
    step.segments.push_back({0, start, length, std::move(tables), source, std::move(saves),
                             adapters[step.segments.size()]});
  }
  std::vector<LogitsRequest> logits_requests;
  for (const auto& [row, target, logprobs] : wanted) {
    if (nb::isinstance<nb::int_>(target)) {
      logits_requests.push_back({row, nb::cast<int>(target), logprobs});
    } else {
      logits_requests.push_back({row, to_sampling_metadata(target), logprobs});
    }
  }
  nb::gil_scoped_release unlocked;
  return program.run(std::move(step), logits_requests, [] {
    nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals()) throw nb::python_error();  // Ctrl-C
  });
}

// For tests: how work would be cut for any number of threads.
void bind_partitions(nb::module_& m) {
  m.def("matmul_tasks", [](int rows, int outputs, int inputs, int threads, bool gemv) {
    require(std::min({rows, outputs, inputs, threads}) > 0, "a size is out of range");
    const auto parts =
        partition(rows, ceil_div(outputs, kPanel), size_t(inputs) * kPanel * 2, threads, gemv);
    nb::list tasks;
    for (int i = 0; i < parts.count(); ++i) {
      const auto [top, bottom, left, right] = parts.task(i);
      tasks.append(nb::make_tuple(top, bottom, left * kPanel, std::min(right * kPanel, outputs)));
    }
    return tasks;
  });
  m.def("attention_tasks",
        [](int start, int length, int kv_heads, int group, int head_size, int threads) {
          require(start >= 0 && std::min({length, kv_heads, group, head_size, threads}) > 0,
                  "a size is out of range");
          const Batch step{std::vector<int>(length), {}, {{0, start, length, {}}}, {}, {}};
          const AttentionShape shape{kv_heads, group, INT32_MAX, partial_size(head_size), false};
          nb::list tasks;
          for (const AttentionTask& t : partition(step, shape, threads).tasks)
            tasks.append(nb::make_tuple(t.head, t.start, t.stop, t.first_span * kSpan,
                                        (t.last_span + 1) * kSpan));
          return tasks;
        });
}

// Keeps the arguments at these places alive for as long as the program.
template <size_t... Places, class F, class... Names>
void operation(nb::class_<Program>& program, const char* name, F f, Names... names) {
  program.def(name, f, names..., nb::keep_alive<1, Places + 2>()...);
}

void bind_program(nb::module_& m) {
  using Maybe = std::optional<Floats>;
  auto vector = [](const char* name) { return nb::arg(name).noconvert().none(); };
  nb::class_<Program> p(m, "Program");
  p.def(nb::init<int>(), "threads"_a);
  p.def("run", run, "tokens"_a, "segments"_a, "logits_requests"_a,
        "heads"_a.noconvert() = nb::none(), "states"_a = nb::tuple(), "adapters"_a = nb::tuple(),
        "token_types"_a = nb::tuple(), "inputs"_a = nb::none(), "hidden_rows"_a = nb::tuple(),
        "hidden"_a.noconvert() = nb::none());
  p.def(
      "fill",
      [](Program& self, const Matrix& matrix, int first, Bytes rows) {
        self.fill(matrix, first, int(rows.shape(0)),
                  {reinterpret_cast<const char*>(rows.data()), rows.size()});
      },
      "matrix"_a, "first"_a, "rows"_a.noconvert());
  p.def(
      "fill_quantized",
      [](Program& self, const Matrix& matrix, int first, Dense<const int8_t> codes,
         Dense<const float> scales, std::optional<Dense<const int8_t>> zeros) {
        require(codes.ndim() == 2, "codes must be rows");
        self.fill(matrix, first, int(codes.shape(0)), {codes.data(), codes.size()},
                  {scales.data(), scales.size()}, view(zeros));
      },
      "matrix"_a, "first"_a, "codes"_a, "scales"_a, "zeros"_a.none());
  p.def("call", [](Program& self, nb::callable function) {
    self.call([function = std::make_shared<nb::callable>(function)](int rows) {
      nb::gil_scoped_acquire locked;
      (*function)(rows);
    });
  });
  operation<0, 1, 4>(p, "embed", &Program::embed, "tokens"_a, "out"_a, "first"_a = 0,
                     "vocab"_a = nb::none(), "site"_a.none() = nb::none());
  operation<0, 1>(p, "embed_types", &Program::embed_types);
  operation<0>(p, "input", &Program::input);
  operation<0, 1>(p, "adapt", &Program::adapt);
  operation<0, 1>(p, "embed_positions", &Program::embed_positions);
  operation<0, 1, 2>(p, "stage", &Program::stage);
  operation<2>(p, "angles", &Program::angles);
  operation<0, 1, 2, 4, 5>(
      p, "norm",
      [](Program& self, Rows x, Maybe weight, Maybe bias, float epsilon, Operand out,
         std::optional<Rows> copy) { self.norm(x, view(weight), view(bias), epsilon, out, copy); },
      "x"_a, vector("weight"), vector("bias"), "epsilon"_a, "out"_a, "copy"_a = nb::none());
  operation<0, 1, 2, 4, 6>(
      p, "norm",
      [](Program& self, Rows x, Maybe weight, Maybe bias, float epsilon, Rows out, int size,
         std::optional<Rows> mean_squares) {
        self.norm(x, view(weight), view(bias), epsilon, out, size, mean_squares);
      },
      "x"_a, vector("weight"), vector("bias"), "epsilon"_a, "out"_a, "size"_a,
      "mean_squares"_a = nb::none());
  operation<0, 1, 2, 3>(
      p, "linear",
      [](Program& self, Operand x, Matrix w, Maybe bias, Rows out, bool add) {
        self.linear(x, w, view(bias), out, add);
      },
      "x"_a, "weight"_a, vector("bias"), "out"_a, "add"_a = false);
  operation<0, 1, 2, 4>(
      p, "expand",
      [](Program& self, Operand x, Matrix w, Maybe bias, Activation f, Operand out) {
        self.expand(x, w, view(bias), f, out);
      },
      "x"_a, "weight"_a, vector("bias"), "activation"_a, "out"_a);
  operation<0, 1, 4, 5, 7, 9, 12>(
      p, "attend",
      [](Program& self, Rows qkv, Cache cache, float scale, std::optional<int> window, Maybe q_norm,
         Maybe k_norm, float epsilon, std::optional<Rows> angles, bool selected_only, Operand out,
         bool interleaved, float cap, Maybe sinks, bool causal) {
        self.attend(qkv, cache, scale, window, view(q_norm), view(k_norm), epsilon, angles,
                    selected_only, out, interleaved, cap, view(sinks), causal);
      },
      "qkv"_a, "cache"_a, "scale"_a, "window"_a.none(), vector("q_norm"), vector("k_norm"),
      "epsilon"_a, "angles"_a.none(), "selected_only"_a, "out"_a, "interleaved"_a = false,
      "softcap"_a = 0.0f, vector("sinks") = nb::none(), "causal"_a = true);
  operation<0, 1, 2>(p, "multiply_heads", &Program::multiply_heads);
  operation<0, 1, 3, 5, 6>(
      p, "convolve",
      [](Program& self, Rows x, Maybe weight, int taps, Maybe bias, bool silu, States states,
         Rows out) { self.convolve(x, view(weight), taps, view(bias), silu, states, out); },
      "x"_a, vector("weight"), "taps"_a, vector("bias"), "silu"_a, "states"_a, "out"_a);
  operation<0, 1, 3, 4, 5, 7, 8>(
      p, "recur",
      [](Program& self, Rows qkv, Rows gates, std::tuple<int, int, int, int> spec, Maybe a_log,
         Maybe dt_bias, Maybe skip, Encoding dtype, States states, Rows out) {
        const auto [heads, key_heads, keys, values] = spec;
        const Recurrence shape{heads, key_heads, keys, values, nullptr, nullptr, nullptr, dtype};
        self.recur(qkv, gates, shape, view(a_log), view(dt_bias), view(skip), states, out);
      },
      "qkv"_a, "gates"_a, "spec"_a, vector("a_log"), vector("dt_bias"), vector("skip"), "dtype"_a,
      "states"_a, "out"_a);
  operation<0, 1, 2>(
      p, "scale_columns",
      [](Program& self, Rows x, Maybe weight, Rows out) {
        self.scale_columns(x, view(weight), out);
      },
      "x"_a, vector("weight"), "out"_a);
  operation<0, 6, 7, 8>(
      p, "route",
      [](Program& self, Rows logits, bool sigmoid, bool normalize, float scale, int groups,
         int top_groups, Maybe bias, Maybe scales, Rows out) {
        const Router router{sigmoid, normalize, scale, groups, top_groups, nullptr, nullptr};
        self.route(logits, router, view(bias), view(scales), out);
      },
      "logits"_a, "sigmoid"_a, "normalize"_a, "scale"_a, "groups"_a, "top_groups"_a, vector("bias"),
      vector("expert_scales"), "out"_a);
  operation<0, 1, 2, 3, 6, 7, 8, 9>(
      p, "mix",
      [](Program& self, Operand x, Rows routes, std::vector<Matrix> up, Maybe up_bias, Activation f,
         float limit, std::vector<Matrix> down, Maybe down_bias, Rows results, Rows out) {
        self.mix(x, routes, up, view(up_bias), {f, limit}, down, view(down_bias), results, out);
      },
      "x"_a, "routes"_a, "up"_a, vector("up_bias"), "activation"_a, "limit"_a, "down"_a,
      vector("down_bias"), "results"_a, "out"_a);
  operation<1, 2, 4>(p, "map", &Program::map);
  operation<1, 2>(p, "activate", &Program::activate);
  operation<0, 1>(p, "concat", &Program::concat);
  operation<0, 2>(p, "mean_square", &Program::mean_square);
  operation<0, 1, 4>(p, "rope", &Program::rope);
  operation<0, 3>(p, "scale_by_position", &Program::scale_by_position);
  operation<0, 1>(p, "convert", nb::overload_cast<Rows, Operand>(&Program::convert));
  operation<0, 1>(p, "convert", nb::overload_cast<Operand, Rows>(&Program::convert));
  operation<0, 1>(p, "select", nb::overload_cast<Rows, Rows>(&Program::select));
  operation<0, 1>(p, "select", nb::overload_cast<Operand, Operand>(&Program::select));
  operation<0>(p, "hidden", nb::overload_cast<Rows>(&Program::hidden));
  operation<0>(p, "hidden", nb::overload_cast<Operand>(&Program::hidden));
  operation<0>(p, "sample", &Program::sample);
}

}  // namespace
}  // namespace OCTAVO_ISA

#define NAMED_MODULE(name, m) NB_MODULE(name, m)
NAMED_MODULE(OCTAVO_ISA, m) {
  using namespace OCTAVO_ISA;
  nb::set_leak_warnings(false);  // a model that lives until exit is no leak
  m.attr("TILE_ROWS") = kRows;
  nb::enum_<Encoding>(m, "Encoding")
      .value("FLOAT32", Encoding::kFloat32)
      .value("BFLOAT16", Encoding::kBfloat16)
      .value("FLOAT16", Encoding::kFloat16)
      .value("E4M3", Encoding::kE4M3)
      .value("E5M2", Encoding::kE5M2)
      .value("INT8", Encoding::kInt8)
      .value("INT16", Encoding::kInt16)
      .value("INT4", Encoding::kInt4)
      .value("SCALED_E4M3", Encoding::kScaledE4M3)
      .value("E2M1", Encoding::kE2M1);
  nb::enum_<Activation>(m, "Activation")
      .value("SILU", Activation::kSilu)
      .value("GELU", Activation::kGelu)
      .value("GELU_TANH", Activation::kGeluTanh)
      .value("QUICK_GELU", Activation::kQuickGelu)
      .value("RELU", Activation::kRelu)
      .value("RELU2", Activation::kRelu2);
  nb::enum_<Arithmetic>(m, "Arithmetic")
      .value("ADD", Arithmetic::kAdd)
      .value("MUL", Arithmetic::kMul)
      .value("SIGMOID_GATE", Arithmetic::kSigmoidGate)
      .value("SCALE", Arithmetic::kScale)
      .value("SOFTCAP", Arithmetic::kSoftcap);
  bind_partitions(m);
  bind_buffers(m);
  bind_program(m);
}
