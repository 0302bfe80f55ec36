// From one token's logits to its experts, best first, and their weights.
#pragma once

#include <cmath>

#include "activations.h"
#include "call.h"

namespace opgraft {

enum class Routed { softmax, sigmoid, normalise, scale, scale_each };
using Row = Matrix<fp32, true>;

// A score this far below the best has no weight.
OPGRAFT_INLINE Floats exp_or_zero(Floats x) { return x < -86.0f ? Floats{} : exp(x); }

template <class Function>
OPGRAFT_INLINE void change(const Row& row, Function function) {
  for_each_vector(0, row.cols, [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
    row.store(0, col, count, function(row.load(0, col, count), col, count));
  });
}

// A function of a row and the ids that it is for.
template <Routed kKind, class Rounded, class Scales>
auto routing_step(float number, float least, Scales scales) {
  return [=](const Row& row, const int64_t* ids) {
    float top = -INFINITY, total = 0;
    if constexpr (kKind == Routed::softmax) {
      for (int64_t i = 0; i < row.cols; ++i) top = row.data[i] > top ? row.data[i] : top;
      change(row, [&](Floats x, auto...) OPGRAFT_LAMBDA { return exp_or_zero(x - top); });
    }
    if constexpr (kKind == Routed::softmax || kKind == Routed::normalise) {
      Floats sums = {};
      for_each_vector(0, row.cols, [&](int64_t col, int64_t count)
                                       OPGRAFT_LAMBDA { sums += row.load(0, col, count); });
      total = sum_lanes(&sums) + number;
      total = total < least ? least : total;
    }
    change(row, [&](Floats x, int64_t col, int64_t count) OPGRAFT_LAMBDA {
      if constexpr (kKind == Routed::sigmoid) x = 1.0f / (1.0f + exp(-x));
      else if constexpr (kKind == Routed::scale) x *= number;
      else if constexpr (kKind == Routed::scale_each)
        for (int64_t i = 0; i < count; ++i) x[i] *= scales.load(0, ids[col + i], 1)[0];
      else x /= total;
      return round_to<Rounded>(x);
    });
  };
}

template <class... Steps>
auto routing_steps(Steps... steps) {
  return [=](const Row& row, const int64_t* ids) { (steps(row, ids), ...); };
}

// Where the best `count` are, best first. NaN wins, and then the lower index.
inline void find_best(const float* scores, int64_t size, int64_t count, int64_t* best) {
  auto beats = [](float a, float b) { return a > b || (a != a && b == b); };
  for (int64_t index = 0; index < size; ++index) {
    int64_t place = min(index, count);
    for (; place > 0 && beats(scores[index], scores[best[place - 1]]); --place)
      if (place < count) best[place] = best[place - 1];
    if (place < count) best[place] = index;
  }
}

// Fills the scores of all groups but the best.
template <int kGroups, int kKept, int kBest, class Rounded>
auto group_limit(float filling) {
  return [=](const Row& choice) {
    const int64_t size = choice.cols / kGroups;
    float totals[kGroups] = {};
    int64_t best[max(kBest, kKept)];
    for (int group = 0; group < kGroups; ++group) {
      find_best(choice.at(0, group * size), size, kBest, best);
      for (int i = 0; i < kBest; ++i) totals[group] += *choice.at(0, group * size + best[i]);
      totals[group] = round_to<Rounded>(splat(totals[group]))[0];
    }
    find_best(totals, kGroups, kKept, best);
    bool stays[kGroups] = {};
    for (int i = 0; i < kKept; ++i) stays[best[i]] = true;
    for (int64_t expert = 0; expert < choice.cols; ++expert)
      if (!stays[expert / size]) choice.data[expert] = filling;
  };
}

template <class Rounded, class Bias>
auto choice_bias(Bias bias) {
  return [=](const Row& choice) {
    change(choice, [&](Floats x, int64_t col, int64_t count) OPGRAFT_LAMBDA {
      return round_to<Rounded>(x + bias.load(0, col, count));
    });
  };
}

template <class Config, class X, class Scoring, class Bias, class Limit, class Weighting, class Ids,
          class Weights>
Status choose_experts(const Config& config, X x, Scoring scoring, Bias bias, Limit limit,
                      Weighting weighting, Ids ids, Weights weights) {
  return for_each_row(config.parallel_for, x.rows, [&](int64_t token) OPGRAFT_APART {
    float* memory = static_cast<float*>(__builtin_alloca(3 * x.cols * sizeof(float)));
    const Row scores{{1, x.cols, 0, 1}, memory}, choice{{1, x.cols, 0, 1}, memory + x.cols};
    const Row taken{{1, ids.cols, 0, 1}, memory + 2 * x.cols};
    for_each_vector(0, x.cols, [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
      scores.store(0, col, count, x.load(token, col, count));
    });
    scoring(scores, nullptr);
    std::memcpy(choice.data, scores.data, x.cols * sizeof(float));
    if constexpr (kPresent<Bias>) bias(choice);
    if constexpr (kPresent<Limit>) limit(choice);
    int64_t* best = ids.at(token, 0);
    find_best(choice.data, x.cols, ids.cols, best);
    for (int64_t i = 0; i < ids.cols; ++i)
      taken.data[i] = (Config::takes_choice ? choice : scores).data[best[i]];
    weighting(taken, best);
    for_each_vector(0, ids.cols, [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
      weights.store(token, col, count, taken.load(0, col, count));
    });
  });
}

}  // namespace opgraft
