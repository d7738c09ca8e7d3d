#ifdef __AMX_BF16__

#include "whole.h"

#include "amx.h"
#include "latent.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kChunk = 2 * kSide;  // the depth of a tile

// One sequence, with a thread's memory for one of its heads at a time.
class Whole {
 public:
  Whole(const Segment& segment, const Heads& heads, const AttentionShape& shape)
      : s_(segment),
        heads_(heads),
        shape_(shape),
        chunks_(heads.size / kChunk),
        padded_(round_up(segment.length, kChunk)) {
    thread_local Scratch memory[4];
    keys_ = memory[0].get<char>(4 * padded_ * heads.size);
    values_ = keys_ + 2 * padded_ * heads.size;
    left_ = memory[1].get<char>(2 * kRows * std::max(padded_, heads.size));
    scores_ = memory[2].get<float>(kRows * (padded_ + kLanes) + kLanes) + kLanes;
    sums_ = memory[3].get<float>(kRows * heads.size);
  }

  // Keys become tiles as [leaf][chunk], and values as [chunk of tokens][16 channels].
  void take(int head) {
    const int key = heads_.query_heads + head, value = key + heads_.kv_heads;
    for (int first = 0; first < s_.length; first += kRows) {
      gather(first, key, 1);
      transpose(false, left_, kTileBytes, chunks_, keys_ + first / kRows * chunks_ * kTileBytes);
    }
    for (int token = 0; token < padded_; token += 2) {
      auto row = [&](int at) {  // padding has a weight of 0
        return heads_.qkv.row(s_.row + std::min(at, s_.length - 1)) + value * heads_.size;
      };
      const float *even = row(token), *odd = row(token + 1);
      char* to = values_ + token / kChunk * 2 * chunks_ * kTileBytes + token % kChunk / 2 * kLine;
      for (int i = 0; i < heads_.size; i += kLanes, to += kTileBytes) {
        const Bits a = load<Bits>(even + i), b = load<Bits>(odd + i);
        store(to, to_bfloat16(Vec(zip<1, 0>(a, b)), Vec(zip<1, 1>(a, b))));
      }
    }
  }

  // A tile of queries. Meanwhile it fetches the same rows for the `next` head, unless that is -1.
  void attend(int head, int first, int next, float scale, Operand out) {
    const int rows = std::min(kRows, s_.length - first);
    const int start = shape_.first_seen(first) / kChunk * kChunk;
    const int end = shape_.horizon(s_, first + rows - 1) - start, size = round_up(end, kChunk);
    const int stride = size + kLanes, leaf_bytes = chunks_ * kTileBytes;
    gather(first, head, scale);
    multiply_across(left_, chunks_, {keys_ + start / kSide * leaf_bytes, kTileBytes, leaf_bytes},
                    ceil_div(end, kSide), scores_, stride);
    for (int r = 0; r < rows; ++r) {
      float* row = scores_ + r * stride;
      for (int i = shape_.first_seen(first + r) - start; i > 0; i -= kLanes)
        store(row + i - kLanes, splat(-kInfinity));
      for (int i = shape_.horizon(s_, first + r) - start; i < size; i += kLanes)
        store(row + i, splat(-kInfinity));
    }
    float most[kRows], inverses[kRows];
    for (int r = 0; r < rows; ++r) most[r] = highest(scores_ + r * stride, size);
    for (int r = 0; r < rows; ++r) {
      if (next >= 0) fetch(first + r, next);
      inverses[r] = 1 / weights(scores_ + r * stride, size, most[r], left_ + r * kLine);
    }
    multiply_across(left_, size / kChunk,
                    {values_ + start / kSide * leaf_bytes, 2 * leaf_bytes, kTileBytes}, 2 * chunks_,
                    sums_, heads_.size);
    for (int r = 0; r < rows; ++r) {
      const float* from = sums_ + r * heads_.size;
      char* to = out.at(s_.row + first + r, head * heads_.size);
      for (int i = 0; i < heads_.size; i += kChunk, to += kTileBytes)
        store(to, to_bfloat16(load(from + i) * inverses[r], load(from + i + kSide) * inverses[r]));
    }
  }

  INLINE void fetch(int token, int head) const {
    const int key = heads_.query_heads + head;
    for (int index : {head * shape_.group, key, key + heads_.kv_heads})
      for (int i = 0; i < heads_.size; i += kLanes)
        __builtin_prefetch(heads_.qkv.row(s_.row + token) + index * heads_.size + i, 0, 2);
  }

 private:
  // Makes a tile of queries or keys the left side. Rows past the end stay as they are.
  INLINE void gather(int first, int index, float scale) {
    const bool plain = !heads_.rope.angles.data && !heads_.q_norm && !heads_.k_norm;
    for (int r = 0; r < std::min(kRows, s_.length - first); ++r) {
      alignas(kLine) float copy[kMaxHeadSize];
      const float* x = plain ? heads_.qkv.row(s_.row + first + r) + index * heads_.size : copy;
      if (!plain) heads_.read(s_.row + first + r, index, copy);
      char* to = left_ + r * kLine;
      for (int i = 0; i < heads_.size; i += kChunk, to += kTileBytes)
        store(to, to_bfloat16(load(x + i) * scale, load(x + i + kSide) * scale));
    }
  }

  static INLINE float highest(const float* scores, int size) {
    Vec most = splat(-kInfinity);
    for (int i = 0; i < size; i += kChunk)
      most = max(most, max(load(scores + i), load(scores + i + kSide)));
    return max_of(most);
  }

  // Returns their sum.
  static INLINE float weights(const float* scores, int size, float most, char* to) {
    Vec total{};
    for (int i = 0; i < size; i += kChunk, to += kTileBytes) {
      const Vec a = exp2<true>(load(scores + i) - most);
      const Vec b = exp2<true>(load(scores + i + kSide) - most);
      store(to, to_bfloat16(a, b)), total += a + b;
    }
    return sum_of(total);
  }

  const Segment s_;
  const Heads heads_;
  const AttentionShape shape_;
  const int chunks_, padded_;
  char *keys_, *values_, *left_;
  float *scores_, *sums_;  // a vector lies free on each side of a row of scores
};

}  // namespace

void attend_whole(Pool& pool, const Batch& step, std::span<const Segment*> segments,
                  const Heads& heads, const AttentionShape& shape, float scale, Operand out) {
  std::ranges::sort(segments, std::greater{}, &Segment::length);
  // Each task has neighbouring heads, and about as many tokens as any other.
  struct Task {
    const Segment* segment;
    int first, stop;
  };
  std::vector<Task> tasks;
  const int64_t fair = ceil_div(int(step.tokens.size()), 4 * pool.threads());
  for (const Segment* s : segments) {
    const int each = int(std::clamp<int64_t>(fair * shape.kv_heads / s->length, 1, shape.kv_heads));
    for (int head = 0; head < shape.kv_heads; head += each)
      tasks.push_back({s, head, std::min(head + each, shape.kv_heads)});
  }
  pool.run(int(tasks.size()), [&](int index) {
    const Task task = tasks[index];
    const Segment& s = *task.segment;
    Whole whole(s, heads, shape);
    Tiles tiles;
    tiles.shape(kRows);
    for (int head = task.first; head < task.stop; ++head) {
      whole.take(head);
      for (int first = 0; first < s.length; first += kRows) {
        const auto wanted = step.selected.begin() + s.row + first;
        if (shape.selected_only &&
            std::none_of(wanted, wanted + std::min(kRows, s.length - first), std::identity{}))
          continue;
        for (int i = 0; i < shape.group; ++i)
          whole.attend(head * shape.group + i, first, !i && head + 1 < task.stop ? head + 1 : -1,
                       scale * kLog2E, out);
      }
    }
  });
}

}  // namespace OCTAVO_ISA

#endif
