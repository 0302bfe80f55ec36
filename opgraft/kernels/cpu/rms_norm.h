// out = h * rsqrt(mean(h * h) + epsilon) * weight, where h = x + residual.
#pragma once

#include "call.h"

namespace opgraft {

// Two passes over each row; the second finds it in the cache.
template <class Config, class X, class Residual, class Weight, class Epsilon, class Out, class Sum>
Status norm_rows(ParallelFor parallel_for, X x, Residual residual, Weight weight,
                 Epsilon epsilon_operand, Out out, Sum sum, float epsilon) {
  if constexpr (kPresent<Epsilon>) epsilon = epsilon_operand.load(0, 0, 1)[0];

  // Captured by value, or each store would make the compiler read the strides again.
  auto norm_row = [=](int64_t row) OPGRAFT_LAMBDA {
    auto first_read = [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
      Floats hidden = x.load(row, col, count);
      if constexpr (kPresent<Residual>) {
        hidden = round_to<typename Sum::Element>(hidden + residual.load(row, col, count));
        sum.store(row, col, count, hidden);
      }
      return hidden;
    };
    // Independent sums hide the latency of the multiply-add.
    Floats squares[Config::accumulators] = {};
    int64_t col = 0;
    while (col + Config::accumulators * kLanes <= x.cols)
      OPGRAFT_UNROLL for (int i = 0; i < Config::accumulators; ++i, col += kLanes) {
        const Floats hidden = first_read(col, kLanes);
        squares[i] += hidden * hidden;
      }
    Floats total = {};
    for_each_vector(col, x.cols, [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
      const Floats hidden = first_read(col, count);
      total += hidden * hidden;
    });
    OPGRAFT_UNROLL for (int i = 0; i < Config::accumulators; ++i) total += squares[i];

    const float mean = sum_lanes(&total) / float(x.cols);
    const Floats root =
        round_to<typename Config::round_root>(splat(1.0f / __builtin_sqrtf(mean + epsilon)));
    for_each_vector(0, x.cols, [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
      Floats normed;
      if constexpr (kPresent<Residual>) normed = sum.load(row, col, count) * root;
      else normed = x.load(row, col, count) * root;
      if constexpr (kPresent<Weight>) {
        Floats scale = weight.load(0, col, count);
        if constexpr (kPresent<typename Config::one_plus_weight>)
          scale = round_to<typename Config::one_plus_weight>(scale + 1.0f);
        normed = round_to<typename Config::round_normed>(normed) * scale;
      }
      out.store(row, col, count, normed);
    });
  };

  // A tile spans whole rows, whatever their width turns out to be.
  const Layout rows{x.rows, 1, 0, 0};
  return for_each_tile<Config>(parallel_for, rows, [&](int64_t token, int64_t) {
    const auto local = norm_row;
    for (int64_t row = token; row < min(token + Config::tile_tokens, x.rows); ++row) local(row);
  });
}

}  // namespace opgraft
