// Checks a batch, and runs a program's kernels on it.
#include <chrono>

#include "program.h"

namespace OCTAVO_ISA {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kPollPeriod = std::chrono::milliseconds(200);

// A selected row, with the numbers of its logits request and of its hidden state, or -1.
struct Pick {
  int row, request, hidden;
};

// Those with logits come first. A row that has both is worked out once.
std::vector<Pick> pick(const std::vector<LogitsRequest>& requests, std::span<const int> hidden) {
  std::vector<Pick> picks;
  for (const LogitsRequest& each : requests) picks.push_back({each.row, int(picks.size()), -1});
  for (int i = 0; i < int(hidden.size()); ++i) {
    const auto end = picks.begin() + requests.size();
    const auto same = std::ranges::find(picks.begin(), end, hidden[i], &Pick::row);
    if (same != end && same->hidden < 0) {
      same->hidden = i;
    } else {
      picks.push_back({hidden[i], -1, i});
    }
  }
  return picks;
}

}  // namespace

// Also numbers the rows and their positions.
void Program::check(Batch& step) const {
  require(step.tokens.size() <= size_t(body_.capacity), "the batch has too many tokens");
  require(step.watched.empty() || step.watched.size() == watched_width_ * step.tokens.size(),
          "the heads do not fit their array");
  for (int token : step.tokens) require(within(token, vocab_), "a token is not in the vocabulary");
  const size_t rows = step.tokens.size();
  require(step.token_types.empty() || step.token_types.size() == rows,
          "token types do not match the tokens");
  step.token_types.resize(rows);
  for (int type : step.token_types)
    require(!types_ || within(type, types_), "a token type is out of range");
  require(step.inputs.empty() || !input_width_ || step.inputs.size() == rows * input_width_,
          "inputs do not match the tokens");
  require(step.hidden.size() == step.hidden_rows.size() * hidden_width_,
          "the hidden states do not fit their array");
  for (int row : step.hidden_rows)
    require(hidden_width_ && within(row, int(rows)), "a selected row has no hidden state");
  for (Segment& s : step.segments) {
    require(s.adapter == kNoAdapter || within(s.adapter, adapters_), "an adapter has no slot");
    s.row = int(step.positions.size());
    require(s.length > 0 && size_t(s.length) <= step.tokens.size() - s.row,
            "segments do not match the tokens");
    require(s.start >= 0 && s.start <= positions_ - s.length, "a position is out of range");
    require(!encoder_ || s.start == 0, "an encoder needs whole sequences");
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
  for (int row : step.hidden_rows) step.selected[row] = true;
  step_ = std::move(step);
  std::vector<int> slots, selected_slots;
  for (const Segment& s : step_.segments) slots.insert(slots.end(), s.length, s.adapter);

  auto polled = Clock::now();
  auto play = [&](std::span<const std::function<void()>> kernels) {
    for (const auto& kernel : kernels) {
      if (Clock::now() - polled > kPollPeriod) poll(), polled = Clock::now();
      kernel();
    }
  };
  [[maybe_unused]] FlushSubnormals flush;
  lora_.assign(slots);
  play(body_.kernels);

  const std::vector<Pick> all = pick(logits_requests, step_.hidden_rows);
  std::vector<SamplerOutput> results(logits_requests.size());
  for (std::span<const Pick> rest = all; !rest.empty();) {
    const auto picks = rest.first(std::min<size_t>(head_.capacity, rest.size()));
    rest = rest.subspan(rows_ = int(picks.size()));
    selected_.clear(), selected_slots.clear();
    for (const Pick& each : picks)
      selected_.push_back(each.row), selected_slots.push_back(slots[each.row]);
    lora_.assign(selected_slots);
    play(std::span(head_.kernels).first(before_logits_));
    pool_.run(step_.hidden.empty() ? 0 : rows_, 2 * kRows, [&](int i) {
      if (picks[i].hidden >= 0)
        read_hidden_(i, &step_.hidden[size_t(picks[i].hidden) * hidden_width_]);
    });
    rows_ = int(std::ranges::count_if(picks, [](const Pick& each) { return each.request >= 0; }));
    if (!rows_) continue;
    lora_.assign(std::span(selected_slots).first(rows_));
    play(std::span(head_.kernels).subspan(before_logits_));
    pool_.run(rows_, [&](int i) {
      const int request = picks[i].request;
      results[request] =
          OCTAVO_ISA::sample(logits_->row(i), logits_->width, logits_requests[request]);
    });
  }
  return results;
}

}  // namespace OCTAVO_ISA
