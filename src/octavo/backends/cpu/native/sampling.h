// Scores and draws tokens. The types mirror those of `octavo.spec.batch`.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

namespace OCTAVO_ISA {

constexpr int kNoToken = -1;

struct Penalties {
  float repetition, presence, frequency;
  std::vector<int> tokens;
  int prompt_length;
  int64_t owner;  // of no use here: counting is cheap beside a step
};

struct SamplingMetadata {
  std::optional<std::string> allowed;
  std::vector<std::pair<int, float>> bias;
  std::optional<Penalties> penalties;
  float temperature, min_p;
  int top_k;
  float top_p;
  double uniform;
};

struct LogitsRequest {
  int row;
  std::variant<int, SamplingMetadata> target;
  std::optional<int> logprobs;
};

// The token, its logprob, its rank, and the likeliest tokens.
using SamplerOutput = std::tuple<int, float, int, std::vector<std::pair<int, float>>>;

// `logits` must have room up to a multiple of 32.
SamplerOutput sample(float* logits, int vocab, const LogitsRequest& wanted);

}  // namespace OCTAVO_ISA
