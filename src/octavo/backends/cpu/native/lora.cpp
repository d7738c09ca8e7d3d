#include "lora.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kTaskRuns = 4;
constexpr int kFetchAhead = 4096;  // bytes of A

// By `count` leaves, which lie `pitch` apart. Few rows take several at once, each as a stream.
template <class S, int R, int C = std::min(tile_width(R), 3)>
NOINLINE void shrink_rows(const char* x, const char* a, size_t pitch, int count, int microtiles,
                          float* out, int stride) {
  for (; count >= C; count -= C, a += C * pitch, out += C * kSide) {
    const char* leaves[C];
    UNROLLED (int c = 0; c < C; ++c) leaves[c] = a + c * pitch;
    Tile<S, R, C> tile;
    tile.clear();
    for (int i = 0; i < microtiles; ++i) {
      UNROLLED (int c = 0; c < C; ++c)
        prefetch(leaves[c] + i * S::kBytes + kFetchAhead / C, S::kBytes);
      tile.add(x + i * tile.kOperandBytes, leaves, size_t(i) * S::kBytes, [](int) {});
    }
    tile.save(out, stride);
  }
  if constexpr (C > 1) shrink_rows<S, R, C - 1>(x, a, pitch, count, microtiles, out, stride);
}

// It fetches the next panel's B meanwhile, since the matmul leaves memory idle here.
template <class S, int R>
NOINLINE void expand_rows(const Lora::Run& run, int panel, float* out) {
  constexpr int C = std::min(tile_width(R), 2);
  constexpr bool kPaired = S::kSteps < kSide;
  const Adapter& f = *run.adapter;
  const int steps = f.rank >> kPaired, pitch = f.padded_rank() * 4 >> kPaired;
  const size_t leaf_bytes = size_t(steps) * S::kStepBytes;
  for (int leaf = 2 * panel; leaf < 2 * panel + 2; leaf += C, out += C * kSide) {
    const char *products[C], *b = f.b + leaf * leaf_bytes, *next = b + 2 * leaf_bytes;
    UNROLLED (int c = 0; c < C; ++c)
      products[c] = run.products +
                    (std::max<int>(f.section_of[leaf + c], 0) * kRows + run.start % kRows) * pitch;
    Tile<S, R, C> tile;
    tile.clear();
    for (ptrdiff_t step = 0; step < steps; ++step, b += S::kStepBytes, next += C * S::kStepBytes) {
      prefetch<2>(next, C * S::kStepBytes);
      UNROLLED (int c = 0; c < C; ++c) {
        Vec right[kParts][1];
        UNROLLED (int v = 0; v < kParts; ++v) S::read(b + c * leaf_bytes, 0, v, right[v]);
        UNROLLED (int r = 0; r < R; ++r) {
          const Vec left = Vec(Bits{} + load<uint32_t>(products[c] + r * pitch + step * 4));
          UNROLLED (int v = 0; v < kParts; ++v) {
            Vec& sum = tile.sums[r][c * kParts + v];
            sum = S::dot(left, right[v][0], sum);
          }
        }
      }
    }
    tile.save(out, kPanel);
  }
}

// Sets each section apart, in the type that B is multiplied by.
void keep(const Lora::Run& run, Format format, const float* sums, int stride) {
  const Adapter& f = *run.adapter;
  const Operand type{nullptr, 0, 0, format.plain().encoding};
  const int size = format.paired ? 2 : 4, pitch = f.padded_rank() * size;
  if (kHasAmx) std::memset(run.products, 0, size_t(f.sections) * kRows * pitch);
  for (int section = 0; section < f.sections; ++section) {
    for (int row = run.start; row < run.stop; ++row) {
      const float* from = sums + row % kRows * stride + section * f.rank;
      char* to = run.products + (section * kRows + row % kRows) * pitch;
      for (int i = 0; i < f.rank; i += kLanes)
        type.put(to + i * size, lane_numbers() < f.rank - i ? load(from + i) : Vec{});
    }
  }
}

}  // namespace

void Lora::assign(std::span<const int> slots) {
  runs_.clear(), first_run_.clear(), tasks_.clear();
  for (int row = 0; row < int(slots.size()); ++row) {
    const int count = int(runs_.size()), slot = slots[row];
    if (row % kRows == 0) first_run_.push_back(count);
    if (slot == kNoAdapter) continue;
    const bool same = row && slot == slots[row - 1];
    if (!same || row % kRows == 0) {
      if (!same || count - tasks_.back() == kTaskRuns) tasks_.push_back(count);
      runs_.push_back({row, row, slot, nullptr, nullptr});
    }
    ++runs_.back().stop;
  }
  first_run_.push_back(int(runs_.size())), tasks_.push_back(int(runs_.size()));
}

// multiply(run, cold, sums, stride) writes a run's products, each at its row of the tile.
template <class Multiply>
const Lora* Lora::shrink_by(Pool& pool, const Site& site, Multiply multiply) {
  auto bytes = [&](const Adapter& f) {
    return size_t(f.sections) * kRows * f.padded_rank() * (site.format.paired ? 2 : 4);
  };
  size_t total = 0;
  for (Run& run : runs_) run.adapter = &site.slots[run.slot], total += bytes(*run.adapter);
  if (!total) return nullptr;
  char* products = products_.get<char>(total);
  for (Run& run : runs_) run.products = std::exchange(products, products + bytes(*run.adapter));
  site_ = &site;
  pool.run(int(tasks_.size()) - 1, [&](int task) {
    const Adapter& f = *runs_[tasks_[task]].adapter;
    if (!f.sections) return;
    thread_local Scratch memory;
    const int stride = f.leaves() * kSide;
    float* sums = memory.get<float>(size_t(kRows) * stride + kLanes);
    Tiles tiles;
    if (kHasAmx && site.format.paired) tiles.shape(kRows);
    for (int i = tasks_[task]; i < tasks_[task + 1]; ++i) {
      multiply(runs_[i], i == tasks_[task], sums, stride);
      keep(runs_[i], site.format, sums, stride);
    }
  });
  return this;
}

const Lora* Lora::shrink(Pool& pool, const Site& site, Operand x) {
  const size_t pitch = site.a_leaf_bytes();
  return shrink_by(pool, site, [&](const Run& run, bool cold, float* sums, int stride) {
    const Adapter& f = *run.adapter;
#ifdef __AMX_BF16__
    auto fetch = [=](const char* tile) {
      if (cold) prefetch<2>(tile + kFetchAhead, kTileBytes);
    };
    if (x.on_amx())
      return multiply_across(x.at(run.start / kRows * kRows, 0), x.chunks(),
                             {f.a, kTileBytes, ptrdiff_t(pitch)}, f.leaves(), sums, stride, fetch);
#endif
    // Another core may have written the rows, and would hand them over one line at a time.
    for (unsigned chunk = 0; cold && chunk < x.chunks(); ++chunk)
      prefetch(x.at(run.start, chunk * kSide), (run.stop - run.start) * x.chunk_bytes());
    site.format.visit<Encoding::kFloat16, !kHasAmx>([&]<class S>(S) {
      with_rows<kRows>(run.stop - run.start, [&](auto r) {
        shrink_rows<S, r()>(x.at(run.start, 0), f.a, pitch, f.leaves(), x.chunks(),
                            sums + run.start % kRows * stride, stride);
      });
    });
  });
}

const Lora* Lora::shrink(Pool& pool, const Site& site, std::span<const int> tokens, int first) {
  return shrink_by(pool, site, [&](const Run& run, bool, float* sums, int stride) {
    site.format.visit<Encoding::kFloat16>([&]<class S>(S) {
      constexpr bool kPaired = S::kSteps < kSide;
      for (int row = run.start; row < run.stop; ++row) {
        const int id = tokens[row] - first;
        for (int i = 0; i < stride; i += kLanes) {
          Vec x[1] = {};
          const char* leaf = run.adapter->a + i / kSide * site.a_leaf_bytes();
          if (id >= 0 && id < site.inputs) S::read(leaf, id >> kPaired, i % kSide / kLanes, x);
          if constexpr (kPaired) x[0] = Vec(id % 2 ? Bits(x[0]) & 0xffff0000 : Bits(x[0]) << 16);
          store(sums + row % kRows * stride + i, x[0]);
        }
      }
    });
  });
}

unsigned Lora::expand(int top, int panel, float* out) const {
  unsigned adapted = 0;
  site_->format.visit<Encoding::kFloat16>([&]<class S>(S) {
    for (const Run& run : of_tiles(top, top + kRows)) {
      const Adapter& f = *run.adapter;
      if (!f.adds_to(panel)) continue;
      const int first = run.start - top, rows = run.stop - run.start;
      with_rows<kRows>(rows,
                       [&](auto r) { expand_rows<S, r()>(run, panel, out + first * kPanel); });
      adapted |= ((1u << rows) - 1) << first;
    }
  });
  return adapted;
}

void Lora::fetch(int top, int bottom, int panel) const {
  const Adapter* last = nullptr;
  for (const Run& run : of_tiles(top, bottom)) {
    const Adapter& f = *run.adapter;
    if (std::exchange(last, &f) == &f || !f.adds_to(panel)) continue;
    const size_t bytes = 2 * site_->leaf_bytes(f.rank);
    prefetch<2>(f.b + panel * bytes, int(bytes));
  }
}

}  // namespace OCTAVO_ISA
