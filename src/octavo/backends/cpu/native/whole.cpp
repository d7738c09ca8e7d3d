#include "whole.h"

#include "activations.h"
#include "amx.h"
#include "latent.h"

namespace OCTAVO_ISA {
namespace {

// The two forms that are multiplied. In both, a line holds a row's `kChunk` values of depth, and a
// right tile has `kTileBytes`: that depth by 16 columns. read(i) gives a vector from value i on.
constexpr int kLeftBytes = kRows * kLine;

struct InFloats {
  static constexpr int kChunk = kSide;
  static constexpr bool kPaired = false;

  template <class Read>
  static INLINE void put(char* line, Read read) {
    UNROLLED (int i = 0; i < kSide; i += kLanes) store(line + i * 4, read(i));
  }

  // Two lines of a right tile.
  static INLINE void put_two(char* tile, int depth, const float* even, const float* odd) {
    std::memcpy(tile + depth * kLine, even, kLine);
    std::memcpy(tile + (depth + 1) * kLine, odd, kLine);
  }

  static NOINLINE void multiply(const char* left, int steps, RightTiles right, int columns,
                                float* out, int stride) {
    for (int column = 0; column < columns; ++column, right.first += right.across) {
      Tile<MicroTile<Encoding::kFloat32, false>, kRows, 1> tile;
      tile.clear();
      for (int step = 0; step < steps; ++step)
        tile.add(left + step * kLeftBytes, &right.first, step * right.down, [](int) {});
      tile.save(out + column * kSide, stride);
    }
  }
};

#ifdef __AMX_BF16__
struct OnAmx {
  static constexpr int kChunk = 2 * kSide;
  static constexpr bool kPaired = true;

  template <class Read>
  static INLINE void put(char* line, Read read) {
    const Vec first = read(0);
    store(line, to_bfloat16(first, read(kSide)));
  }

  static INLINE void put_two(char* tile, int depth, const float* even, const float* odd) {
    const Bits a = load<Bits>(even), b = load<Bits>(odd);
    store(tile + depth / 2 * kLine, to_bfloat16(Vec(zip<1, 0>(a, b)), Vec(zip<1, 1>(a, b))));
  }

  static INLINE void multiply(const char* left, int steps, RightTiles right, int columns,
                              float* out, int stride) {
    multiply_across(left, steps, right, columns, out, stride);
  }
};
#endif

// One sequence, with a thread's memory for one of its heads at a time.
template <class Form>
class Whole {
  static constexpr int kChunk = Form::kChunk;

 public:
  Whole(const Segment& segment, const Heads& heads, const AttentionShape& shape)
      : s_(segment),
        heads_(heads),
        shape_(shape),
        chunks_(heads.size / kChunk),
        leaves_(heads.size / kSide),
        padded_(round_up(segment.length, kChunk)) {
    thread_local Scratch memory[4];
    const int side_bytes = padded_ * chunks_ * kLine;
    keys_ = memory[0].get<char>(2 * side_bytes), values_ = keys_ + side_bytes;
    left_ = memory[1].get<char>(std::max(padded_ / kChunk * kLeftBytes, chunks_ * kTileBytes));
    scores_ = memory[2].get<float>(kRows * (padded_ + kLanes) + kLanes) + kLanes;
    sums_ = memory[3].get<float>(kRows * heads.size);
  }

  // Keys become tiles as [16 tokens][chunk], and values as [chunk of tokens][16 channels].
  void take(int head) {
    const int key = heads_.query_heads + head, value = key + heads_.kv_heads;
    for (int first = 0; first < s_.length; first += kSide) {
      gather<kSide>(first, key, 1);
      transpose(false, left_, kTileBytes, chunks_, keys_ + first * chunks_ * kLine);
    }
    auto row = [&](int token) {  // padding has a weight of 0
      return heads_.qkv.row(s_.row + std::min(token, s_.length - 1)) + value * heads_.size;
    };
    for (int token = 0; token < padded_; token += 2) {
      const float *even = row(token), *odd = row(token + 1);
      char* tile = values_ + token / kChunk * leaves_ * kTileBytes;
      for (int i = 0; i < heads_.size; i += kSide, tile += kTileBytes)
        Form::put_two(tile, token % kChunk, even + i, odd + i);
    }
  }

  // A tile of queries. Meanwhile it fetches the same rows for the `next` head, unless that is -1.
  void attend(int head, int first, int next, float scale, Operand out) {
    const int rows = std::min(kRows, s_.length - first);
    const int start = shape_.first_seen(first) / kChunk * kChunk;
    const int end = shape_.horizon(s_, first + rows - 1) - start, size = round_up(end, kChunk);
    const int stride = size + kLanes, offset = start * chunks_ * kLine;
    gather<kRows>(first, head, scale);
    Form::multiply(left_, chunks_, {keys_ + offset, kTileBytes, chunks_ * kTileBytes},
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
    Form::multiply(left_, size / kChunk, {values_ + offset, leaves_ * kTileBytes, kTileBytes},
                   leaves_, sums_, heads_.size);
    for (int r = 0; r < rows; ++r) {
      const float* from = sums_ + r * heads_.size;
      char* to = out.at(s_.row + first + r, head * heads_.size);
      for (int i = 0; i < heads_.size; i += kChunk, to += kLeftBytes)
        Form::put(to, [&](int at) { return load(from + i + at) * inverses[r]; });
    }
  }

 private:
  INLINE void fetch(int token, int head) const {
    const int key = heads_.query_heads + head;
    for (int index : {head * shape_.group, key, key + heads_.kv_heads})
      prefetch<2>(heads_.qkv.row(s_.row + token) + index * heads_.size, heads_.size * 4);
  }

  // Makes so many queries or keys the left side. Past the end the last is repeated.
  template <int Count>
  INLINE void gather(int first, int index, float scale) {
    const bool plain = !heads_.rope.angles.data && !heads_.q_norm && !heads_.k_norm;
    for (int r = 0; r < Count; ++r) {
      alignas(kLine) float copy[kMaxHeadSize];
      const int row = s_.row + std::min(first + r, s_.length - 1);
      const float* x = plain ? heads_.qkv.row(row) + index * heads_.size : copy;
      if (!plain) heads_.read(row, index, copy);
      char* to = left_ + r * kLine;
      for (int i = 0; i < heads_.size; i += kChunk, to += Count * kLine)
        Form::put(to, [&](int at) { return load(x + i + at) * scale; });
    }
  }

  static INLINE float highest(const float* scores, int size) {
    Vec most = splat(-kInfinity);
    for (int i = 0; i < size; i += kChunk) {
      Vec own = load(scores + i);
      UNROLLED (int at = kLanes; at < kChunk; at += kLanes) own = max(own, load(scores + i + at));
      most = max(most, own);
    }
    return max_of(most);
  }

  // Returns their sum.
  static INLINE float weights(const float* scores, int size, float most, char* to) {
    Vec total{};
    for (int i = 0; i < size; i += kChunk, to += kLeftBytes)
      Form::put(to, [&](int at) {
        const Vec weight = exp2<Form::kPaired>(load(scores + i + at) - most);
        total += weight;
        return weight;
      });
    return sum_of(total);
  }

  const Segment& s_;
  const Heads heads_;
  const AttentionShape shape_;
  const int chunks_, leaves_, padded_;
  char *keys_, *values_, *left_;
  float *scores_, *sums_;  // a vector lies free on each side of a row of scores
};

// Some neighbouring KV heads of one sequence.
struct WholeTask {
  const Segment* segment;
  int first, stop;
};

template <class Form>
void run_whole(WholeTask task, const Batch& step, const Heads& heads, const AttentionShape& shape,
               float scale, Operand out) {
  const Segment& s = *task.segment;
  Whole<Form> whole(s, heads, shape);
  Tiles tiles;
  if (Form::kPaired) tiles.shape(kRows);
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
}

}  // namespace

void attend_whole(Pool& pool, const Batch& step, std::span<const Segment*> segments,
                  const Heads& heads, const AttentionShape& shape, float scale, Operand out) {
  std::ranges::sort(segments, std::greater{}, &Segment::length);
  // Each task has about as many tokens as any other.
  std::vector<WholeTask> tasks;
  const int64_t fair = ceil_div(int(step.tokens.size()), 4 * pool.threads());
  for (const Segment* s : segments) {
    const int each = int(std::clamp<int64_t>(fair * shape.kv_heads / s->length, 1, shape.kv_heads));
    for (int head = 0; head < shape.kv_heads; head += each)
      tasks.push_back({s, head, std::min(head + each, shape.kv_heads)});
  }
  auto run = run_whole<InFloats>;
#ifdef __AMX_BF16__
  if (out.on_amx()) run = run_whole<OnAmx>;
#endif
  pool.run(int(tasks.size()), [&](int i) { run(tasks[i], step, heads, shape, scale, out); });
}

}  // namespace OCTAVO_ISA
