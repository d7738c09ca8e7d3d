// Tokens are sorted by expert, and multiplied as rows of dense matmuls are. A token's results are
// then added in the order of its choices, so no other token has a say in its bits.
#include "experts.h"

#include <numeric>

namespace OCTAVO_ISA {
namespace {

// With so many groups each, threads take whole ones: those stay in cache, and need no barriers.
constexpr int kGroupsPerThread = 8;

// Takes the first of the highest out of the running.
int take_best(float* merits, int count) {
  float* best = std::max_element(merits, merits + count);
  *best = -kInfinity;
  return int(best - merits);
}

void drop_groups(float* merits, int count, const Router& router) {
  const int size = count / router.groups;
  float totals[kMostExperts];
  for (int group = 0; group < router.groups; ++group) {
    float own[kMostExperts];
    std::copy_n(merits + group * size, size, own);
    totals[group] = merits[group * size + take_best(own, size)];
    if (size > 1) totals[group] += *std::max_element(own, own + size);
  }
  for (int i = 0; i < router.top_groups; ++i) take_best(totals, router.groups);
  for (int group = 0; group < router.groups; ++group)
    if (totals[group] > -kInfinity) std::fill_n(merits + group * size, size, -kInfinity);
}

// Some of the rows that chose one expert.
struct Group {
  int expert, first, rows;
};

// Takes the groups through their MLPs together. Sorted row i is of the token `tokens[i]`.
void run_groups(Pool& pool, std::span<const Group> groups, const int* tokens, Operand x,
                const Experts& experts, Rows results) {
  const Matrix &up = experts.up.matrices[0], &down = experts.down.matrices[0];
  size_t tiles = 0;
  for (const Group& each : groups) tiles += ceil_div(each.rows, kRows);
  const auto room = Operand::room;
  thread_local Scratch scratch;
  char* next =
      scratch.get<char>(tiles * (room(1, up.width) + room(1, down.inputs) + room(1, down.width)));
  auto operand = [&](int rows, int width, Encoding type) {
    char* data = std::exchange(next, next + room(rows, width));
    return Operand{data, rows, width, type};
  };

  const int count = int(groups.size()), grain = ceil_div(2 * kRows * count, int(tiles) * 2);
  std::vector<Matmul> ups, downs;
  std::vector<Operand> hidden;
  for (auto [expert, _, rows] : groups) {
    ups.push_back(experts.up.times(expert, rows, operand(rows, up.width, up.compute)));
    hidden.push_back(operand(rows, down.inputs, x.type));
    const Operand in = down.staged ? operand(rows, down.width, down.compute) : hidden.back();
    downs.push_back(experts.down.times(expert, rows, in));
  }
  pool.run(count, grain, [&](int i) {
    for (int row = 0; row < groups[i].rows; ++row)
      stage_row(x, tokens[groups[i].first + row], ups[i].w, ups[i].x, row);
  });
  each_task(pool, ups,
            [&](int i, MatmulTask task) { expand(ups[i], task, experts.gate, hidden[i]); });
  pool.run(count * down.staged, grain, [&](int i) {
    for (int row = 0; row < groups[i].rows; ++row)
      stage_row(hidden[i], row, downs[i].w, downs[i].x, row);
  });
  each_task(pool, downs, [&](int i, MatmulTask task) {
    Rows own = results;
    own.data = results.row(groups[i].first);
    linear(downs[i], task, own, false);
  });
}

}  // namespace

void route(Pool& pool, int rows, Rows logits, const Router& router, Rows out) {
  const int count = logits.width, top = out.width / 2;
  pool.run(rows, 32, [&](int row) {
    const float* x = logits.row(row);
    float scores[kMostExperts], merits[kMostExperts];
    const float most = *std::max_element(x, x + count);
    for (int i = 0; i < count; i += kLanes)
      store(scores + i,
            router.sigmoid ? sigmoid(load(x + i)) : exp2((load(x + i) - most) * kLog2E));
    const float inverse = router.sigmoid ? 1 : 1 / std::accumulate(scores, scores + count, 0.0f);
    for (int i = 0; i < count; ++i) {
      scores[i] *= inverse;
      // A NaN ranks first, and so reaches the result.
      merits[i] = std::min(1e30f, scores[i] + (router.bias ? router.bias[i] : 0));
    }
    if (router.top_groups < router.groups) drop_groups(merits, count, router);
    float *chosen = out.row(row), *weights = chosen + top, total = 1e-20f;
    for (int k = 0; k < top; ++k) {
      const int expert = take_best(merits, count);
      chosen[k] = float(expert), total += scores[expert];
      weights[k] = scores[expert] * (router.expert_scales ? router.expert_scales[expert] : 1);
    }
    for (int k = 0; k < top; ++k) weights[k] *= router.scale / (router.normalize ? total : 1);
    out.clear_padding(row);
  });
}

void mix(Pool& pool, int rows, Operand x, Rows routes, const Experts& experts, Rows results,
         Rows out) {
  const int top = routes.width / 2, count = int(experts.up.matrices.size());
  auto expert_of = [&](int pair) {
    const float number = routes.row(pair / top)[pair % top];
    return number >= 0 && number < count ? int(number) : 0;
  };
  std::vector<int> starts(count + 1), tokens(rows * top), places(rows * top);
  for (int pair = 0; pair < rows * top; ++pair) ++starts[expert_of(pair) + 1];
  std::vector<Group> groups;
  for (int expert = 0; expert < count; ++expert) {
    const int own = std::exchange(starts[expert + 1], starts[expert + 1] + starts[expert]);
    for (int done = 0, size = own ? block_rows(own) : 0; done < own; done += size)
      groups.push_back({expert, starts[expert] + done, std::min(size, own - done)});
  }
  for (int pair = 0; pair < rows * top; ++pair)
    tokens[places[pair] = starts[expert_of(pair)]++] = pair / top;

  if (int(groups.size()) < kGroupsPerThread * pool.threads()) {
    if (rows) run_groups(pool, groups, tokens.data(), x, experts, results);
  } else {
    std::ranges::stable_sort(groups, std::greater(), &Group::rows);
    pool.run(int(groups.size()), [&](int i) {
      thread_local Pool alone(1);
      run_groups(alone, {&groups[i], 1}, tokens.data(), x, experts, results);
    });
  }
  pool.run(rows, 8, [&](int row) {
    const float* weights = routes.row(row) + top;
    for (int i = 0; i < out.width; i += kLanes) {
      Vec sum{};
      for (int k = 0; k < top; ++k)
        sum = fma(load(results.row(places[row * top + k]) + i), splat(weights[k]), sum);
      store(out.row(row) + i, sum);
    }
    out.clear_padding(row);
  });
}

}  // namespace OCTAVO_ISA
