// Operations across the lanes of vectors. Each works in a fixed order.
#pragma once

#include <utility>

#include "vector.h"

namespace opgraft {

using EachLane = std::make_integer_sequence<int, kLanes>;

// The lanes of `b` are numbered after those of `a`.
template <int... kPicked>
OPGRAFT_INLINE Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kPicked...);
#else
  return __builtin_shuffle(a, b, Words{kPicked...});
#endif
}

template <int... kLane>
OPGRAFT_INLINE Floats lane_numbers(std::integer_sequence<int, kLane...>) {
  return Floats{kLane...};
}

// The first `count` lanes of `values`, and `rest` in the others.
OPGRAFT_INLINE Floats first_lanes(Floats values, int64_t count, float rest) {
  return lane_numbers(EachLane{}) < float(count) ? values : splat(rest);
}

// Adds lanes that are `kGap` apart. The sums of `a` and of `b` take turns, `kGap` at a time.
template <int kGap, int... kLane>
OPGRAFT_INLINE Floats fold(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane & kGap ? kLanes + kLane - kGap : kLane)...>(a, b) +
         shuffle<(kLane & kGap ? kLanes + kLane : kLane + kGap)...>(a, b);
}

// Lane i is the sum of the lanes of vector i. It takes a fraction of the steps of `sum_lanes` on each.
template <int kCount>
OPGRAFT_INLINE Floats sum_each(const Floats (&vectors)[kCount]) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    Floats folded[kCount / 2];
    OPGRAFT_UNROLL for (int i = 0; i < kCount / 2; ++i)
      folded[i] = fold<kCount / 2>(vectors[i], vectors[i + kCount / 2], EachLane{});
    return sum_each(folded);
  }
}

OPGRAFT_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// The largest lane, in every lane.
template <int kGap = kLanes / 2, int... kLane>
OPGRAFT_INLINE Floats largest(Floats values, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kGap == 0) return values;
  else return largest<kGap / 2>(larger(values, shuffle<(kLane ^ kGap)...>(values, values)), lanes);
}

OPGRAFT_INLINE Floats largest(Floats values) { return largest(values, EachLane{}); }

}  // namespace opgraft
