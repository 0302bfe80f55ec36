// out = h * rsqrt(mean(h * h) + epsilon) * weight, where h = x + residual.
#pragma once

#include "call.h"

namespace opgraft {

template <class Result, class OnePlusWeight, class RoundRoot, class RoundNormed, class Weight>
struct Norm {
  using Element = Result;
  Weight weight;
  float epsilon;

  // Two passes over the row; the second finds it in the cache. Operands come by value, or each store
  // would make the compiler read the strides again.
  template <int kAccumulators, class X, class Residual, class Out, class Sum>
  OPGRAFT_INLINE void run(const X x, const Residual residual, const Out out, const Sum sum,
                          int64_t row) const {
    auto first_read = [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
      Floats hidden = x.load(row, col, count);
      if constexpr (kPresent<Residual>) {
        hidden = round_to<typename Sum::Element>(hidden + residual.load(row, col, count));
        sum.store(row, col, count, hidden);
      }
      return hidden;
    };
    // Independent sums hide the latency of the multiply-add.
    Floats squares[kAccumulators] = {};
    int64_t col = 0;
    while (col + kAccumulators * kLanes <= x.cols)
      OPGRAFT_UNROLL for (int i = 0; i < kAccumulators; ++i, col += kLanes) {
        const Floats hidden = first_read(col, kLanes);
        squares[i] += hidden * hidden;
      }
    Floats total = {};
    for_each_vector(col, x.cols, [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
      const Floats hidden = first_read(col, count);
      total += hidden * hidden;
    });
    OPGRAFT_UNROLL for (int i = 0; i < kAccumulators; ++i) total += squares[i];

    const float mean = sum_lanes(&total) / float(x.cols);
    const Floats root = round_to<RoundRoot>(splat(1.0f / __builtin_sqrtf(mean + epsilon)));
    const Weight scales = weight;
    for_each_vector(0, x.cols, [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
      Floats normed;
      if constexpr (kPresent<Residual>) normed = sum.load(row, col, count) * root;
      else normed = x.load(row, col, count) * root;
      if constexpr (kPresent<Weight>) {
        Floats scale = scales.load(0, col, count);
        if constexpr (kPresent<OnePlusWeight>) scale = round_to<OnePlusWeight>(scale + 1.0f);
        normed = round_to<RoundNormed>(normed) * scale;
      }
      out.store(row, col, count, normed);
    });
  }
};

template <class Result, class OnePlusWeight, class RoundRoot, class RoundNormed, class Weight,
          class Epsilon>
auto norm(Weight weight, Epsilon epsilon_operand, float epsilon) {
  if constexpr (kPresent<Epsilon>) epsilon = epsilon_operand.load(0, 0, 1)[0];
  return Norm<Result, OnePlusWeight, RoundRoot, RoundNormed, Weight>{weight, epsilon};
}

template <class Config, class Norm, class X, class Residual, class Out, class Sum>
Status norm_rows(const Config& config, Norm norm, X x, Residual residual, Out out, Sum sum) {
  // A tile spans whole rows, whatever their width turns out to be.
  return for_each_tile(config, {x.rows, 1}, [&](int64_t token, int64_t) {
    for (int64_t row = token; row < min(token + Config::tile_tokens, x.rows); ++row)
      norm.template run<Config::accumulators>(x, residual, out, sum, row);
  });
}

}  // namespace opgraft
