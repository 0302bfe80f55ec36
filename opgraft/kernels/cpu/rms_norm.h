// out = h * rsqrt(mean(h * h) + epsilon) * weight, where h = x + residual. A LayerNorm first
// subtracts the mean of h.
#pragma once

#include "epilogue.h"

namespace opgraft {

// The mean of `term(col, count)` over a row. Independent sums hide the latency of the addition.
template <int kAccumulators, class Term>
OPGRAFT_INLINE float mean_of(int64_t cols, Term term) {
  Floats sums[kAccumulators] = {};
  int64_t col = 0;
  while (col + kAccumulators * kLanes <= cols)
    OPGRAFT_UNROLL for (int i = 0; i < kAccumulators; ++i, col += kLanes)
      sums[i] += term(col, kLanes);
  Floats total = {};
  for_each_vector(col, cols, [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
    total += term(col, count);
  });
  OPGRAFT_UNROLL for (int i = 0; i < kAccumulators; ++i) total += sums[i];
  return sum_lanes(&total) / float(cols);
}

template <class Result, class Scaled, class OnePlusWeight, class RoundRoot, class RoundNormed,
          bool kCentred, class Weight, class Steps>
struct Norm {
  using Element = Result;
  Weight weight;
  float epsilon;
  Steps steps;

  // Later passes find the row in the cache. Operands come by value, or each store would make the
  // compiler read the strides again. To the steps, the row is the token `first + row`.
  template <int kAccumulators, class X, class Residual, class Out, class Sum>
  OPGRAFT_INLINE void run(const X x, const Residual residual, const Out out, const Sum sum,
                          int64_t row, int64_t first = 0) const {
    auto first_read = [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
      Floats hidden = x.load(row, col, count);
      if constexpr (kPresent<Residual>) {
        hidden = round_to<typename Sum::Element>(hidden + residual.load(row, col, count));
        sum.store(row, col, count, hidden);
      }
      return hidden;
    };
    float mean = 0;
    if constexpr (kCentred) mean = mean_of<kAccumulators>(x.cols, first_read);
    auto read_again = [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
      Floats hidden;
      if constexpr (kPresent<Residual>) hidden = sum.load(row, col, count);
      else hidden = x.load(row, col, count);
      return kCentred ? first_lanes(hidden - mean, count, 0) : hidden;
    };
    auto square = [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
      const Floats hidden = kCentred ? read_again(col, count) : first_read(col, count);
      return hidden * hidden;
    };
    const Floats root = root_of(mean_of<kAccumulators>(x.cols, square));
    scale(read_again, root, out, row, first);
  }

  OPGRAFT_INLINE Floats root_of(float mean_square) const {
    return round_to<RoundRoot>(splat(1.0f / __builtin_sqrtf(mean_square + epsilon)));
  }

  // `out` holds the channels from `first_col` on, which are those that `read` gives.
  template <class Read, class Out>
  OPGRAFT_INLINE void scale(Read read, Floats root, const Out out, int64_t row, int64_t first,
                            int64_t first_col = 0) const {
    const Weight scales = weight;
    const Steps finish = steps;
    for_each_vector(0, out.cols, [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
      Floats normed = read(col, count) * root;
      if constexpr (kPresent<Weight>) {
        Floats scale = scales.load(0, first_col + col, count);
        if constexpr (kPresent<OnePlusWeight>) scale = round_to<OnePlusWeight>(scale + 1.0f);
        normed = round_to<RoundNormed>(normed) * scale;
      }
      out.store(row, col, count, finish(round_to<Scaled>(normed), first + row, col, count));
    });
  }
};

// `Scaled` is what is rounded to before the steps.
template <class Result, class Scaled, class OnePlusWeight, class RoundRoot, class RoundNormed,
          bool kCentred, class Weight, class Epsilon, class Steps>
auto norm(Weight weight, Epsilon epsilon_operand, float epsilon, Steps steps) {
  if constexpr (kPresent<Epsilon>) epsilon = epsilon_operand.load(0, 0, 1)[0];
  return Norm<Result, Scaled, OnePlusWeight, RoundRoot, RoundNormed, kCentred, Weight, Steps>{
      weight, epsilon, steps};
}

// A norm whose result is stored for other ops too. A second may follow it.
template <class First, class Stored, class Second>
struct SharedNorm {
  using Element = typename std::conditional_t<kPresent<Second>, Second, First>::Element;
  First shared;
  Stored stored;
  Second second;

  template <int kAccumulators, class X, class Out>
  OPGRAFT_INLINE void run(const X x, Absent none, const Out out, Absent, int64_t row,
                          int64_t first) const {
    const Stored rows{{x.rows, x.cols, stored.row_stride, stored.col_stride}, stored.at(first, 0)};
    shared.template run<kAccumulators>(x, none, rows, none, row, first);
    if constexpr (kPresent<Second>)
      second.template run<kAccumulators>(rows, none, out, none, row, first);
    else std::memcpy(out.at(row, 0), rows.at(row, 0), x.cols * sizeof(Element));
  }
};

template <class First, class Stored, class Second>
SharedNorm<First, Stored, Second> shared_norm(First shared, Stored stored, Second second) {
  return {shared, stored, second};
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
