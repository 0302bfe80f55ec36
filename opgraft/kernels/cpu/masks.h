// Reads an attention's mask as a bias, and finds the part of the cache that it leaves visible.
#pragma once

#include "heads.h"
#include "vector.h"

namespace opgraft {

constexpr float kNothing = -__builtin_inff();

// A bias that would absorb any finite score takes the place of every score.
OPGRAFT_INLINE Floats biased(Floats scores, Floats bias) {
  constexpr float kAbsorbing = -1e30f;
  return bias <= kAbsorbing ? bias : scores + bias;
}

// Some tokens of a cache.
struct Extent {
  int64_t first, end;

  int64_t size() const { return end - first; }

  // The last of the parts may be empty.
  Extent share(int64_t part, int64_t parts) const {
    const int64_t each = ceil_div(size(), parts);
    return {min(first + part * each, end), min(first + (part + 1) * each, end)};
  }
};

// One query's bias for each token of the cache.
template <class Row>
struct Bias {
  Row row;
  int64_t length;
  float if_true, if_false;

  // Lanes past the end of the cache hold any value.
  OPGRAFT_INLINE Floats load(int64_t cached) const {
    const int64_t count = min(kLanes, length - cached);
    if constexpr (std::is_same_v<typename Row::Element, bool>) {
      const Words flags = zero_extend(row.template read<Bytes>(0, cached, count));
      return flags != 0 ? splat(if_true) : splat(if_false);
    } else {
      return row.load(0, cached, count);
    }
  }

  // The tokens from the first to the last whose bias is above `floor`, or is NaN.
  Extent above(float floor) const {
    auto hits = [&](int64_t cached) OPGRAFT_LAMBDA {
      return first_lanes(load(cached) <= floor ? Floats{} : splat(1), length - cached, 0);
    };
    auto any = [](Floats lanes) OPGRAFT_LAMBDA { return sum_lanes(&lanes) != 0; };
    int64_t first = 0, last = (length - 1) / kLanes * kLanes;
    while (first < length && !any(hits(first))) first += kLanes;
    if (first >= length) return {0, 0};
    while (!any(hits(last))) last -= kLanes;
    const Floats lane = lane_numbers(EachLane{});
    const Floats after_first = hits(first) * (float(kLanes) - lane), up_to_last = hits(last) * lane;
    return {first + kLanes - int(largest(after_first)[0]), last + int(largest(up_to_last)[0]) + 1};
  }

  // Whether any bias in `extent` is above `floor`.
  bool reaches(float floor, Extent extent) const {
    for (int64_t cached = extent.first; cached < extent.end; cached += kLanes)
      if (largest(first_lanes(load(cached), extent.end - cached, kNothing))[0] > floor) return true;
    return false;
  }
};

// A bias of at most `hidden` does not count for a query that has one above `seen`.
template <class Values>
struct Mask {
  Values values;
  float if_true, if_false, hidden, seen;

  bool is_same_for_all_heads() const { return values.strides[1] == 0; }

  OPGRAFT_INLINE auto bias(Index query, int64_t length) const {
    const auto row = rows_at(values, query);
    return Bias<std::decay_t<decltype(row)>>{row, length, if_true, if_false};
  }

  // The range of the cache outside which these heads see nothing.
  Extent visible(int64_t batch, int64_t first_head, int64_t heads, int64_t length) const {
    Extent all = {length, 0};
    for (int64_t head = 0; head < (is_same_for_all_heads() ? 1 : heads); ++head)
      for (int64_t token = 0; token < values.sizes[2]; ++token) {
        const auto row = bias({batch, first_head + head, token}, length);
        const Extent own = row.above(hidden);
        // To a query that sees no key, the hidden ones are as good as any.
        if (!row.reaches(seen, own)) return {0, length};
        all = {min(all.first, own.first), max(all.end, own.end)};
      }
    return all;
  }
};

template <class Values>
Mask<Values> mask(Values values, float if_true, float if_false, float hidden, float seen) {
  return {values, if_true, if_false, hidden, seen};
}

struct NoMask {
  struct Zeros {
    OPGRAFT_INLINE Floats load(int64_t) const { return Floats{}; }
  };

  bool is_same_for_all_heads() const { return true; }
  Zeros bias(Index, int64_t) const { return {}; }
  Extent visible(int64_t, int64_t, int64_t, int64_t length) const { return {0, length}; }
};

inline NoMask no_mask() { return {}; }

}  // namespace opgraft
