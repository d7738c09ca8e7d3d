// The half of a program that checks a batch, and runs it.
#include <chrono>

#include "program.h"

namespace OCTAVO_ISA {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kPollPeriod = std::chrono::milliseconds(200);

}  // namespace

// Also numbers the rows and their positions.
void Program::check(Batch& step) const {
  require(step.tokens.size() <= size_t(body_.capacity), "the batch has too many tokens");
  require(step.watched.empty() || step.watched.size() == watched_width_ * step.tokens.size(),
          "the heads do not fit their array");
  for (int token : step.tokens) require(within(token, vocab_), "a token is not in the vocabulary");
  for (Segment& s : step.segments) {
    s.row = int(step.positions.size());
    require(s.length > 0 && size_t(s.length) <= step.tokens.size() - s.row,
            "segments do not match the tokens");
    require(s.start >= 0 && s.start <= positions_ - s.length, "a position is out of range");
    require(int(s.block_tables.size()) >= tables_, "a block table is missing");
    for (const std::vector<int>& table : s.block_tables) {
      require(!block_size_ || table.size() * block_size_ >= size_t(s.start + s.length),
              "a block table is too short");
      for (int block : table) require(within(block, blocks_), "a block is not in the cache");
    }
    require(within(s.source, slots_) &&
                std::ranges::is_sorted(s.saves, {}, &std::pair<int, int>::first),
            "a state's slots are out of range or of order");
    for (const auto& [count, slot] : s.saves)
      require(count >= 0 && within(slot, slots_), "a state's slots are out of range or of order");
    for (int i = 0; i < s.length; ++i) step.positions.push_back(s.start + i);
  }
  require(step.positions.size() == step.tokens.size(), "segments do not match the tokens");
}

void Program::check(const LogitsRequest& wanted, int rows) const {
  require(logits_ && within(wanted.row, rows), "a selected row has no logits");
  require(wanted.logprobs.value_or(0) >= 0, "a count of logprobs is negative");
  auto check_token = [&](int t) {
    require(within(t, logits_->width), "a token is not in the vocabulary");
  };
  const SamplingMetadata* metadata = std::get_if<SamplingMetadata>(&wanted.target);
  if (!metadata) return check_token(std::get<int>(wanted.target));
  require(!metadata->allowed || metadata->allowed->size() * 8 >= size_t(logits_->width),
          "a mask is too short");
  require(metadata->temperature >= 0 && metadata->min_p <= 1 && metadata->top_k >= 0,
          "a sampling parameter is out of range");
  for (auto [token, _] : metadata->bias) check_token(token);
  if (metadata->penalties) std::ranges::for_each(metadata->penalties->tokens, check_token);
}

std::vector<SamplerOutput> Program::run(Batch step,
                                        const std::vector<LogitsRequest>& logits_requests,
                                        void (*poll)()) {
  std::lock_guard lock(running_);
  check(step);
  rows_ = int(step.tokens.size());
  step.selected.assign(rows_, false);
  for (const LogitsRequest& each : logits_requests)
    check(each, rows_), step.selected[each.row] = true;
  step_ = std::move(step);

  auto polled = Clock::now();
  auto play = [&](const Stage& stage) {
    for (const auto& kernel : stage.kernels) {
      if (Clock::now() - polled > kPollPeriod) poll(), polled = Clock::now();
      kernel();
    }
  };
  [[maybe_unused]] FlushSubnormals flush;
  play(body_);
  std::vector<SamplerOutput> results(logits_requests.size());
  for (size_t first = 0; first < logits_requests.size(); first += rows_) {
    rows_ = int(std::min<size_t>(head_.capacity, logits_requests.size() - first));
    selected_.clear();
    for (int i = 0; i < rows_; ++i) selected_.push_back(logits_requests[first + i].row);
    play(head_);
    pool_.run(rows_, [&](int i) {
      results[first + i] =
          OCTAVO_ISA::sample(logits_->row(i), logits_->width, logits_requests[first + i]);
    });
  }
  return results;
}

}  // namespace OCTAVO_ISA
