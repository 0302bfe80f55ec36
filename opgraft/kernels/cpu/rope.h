// (a, b) -> (a * cos - b * sin, b * cos + a * sin) for each pair of channels; the rest is copied.
#pragma once

#include "call.h"

namespace opgraft {

struct Pairs {
  Floats first, second;
};

// Members lie next to each other, or `kPairs` apart. `start` is the first member of pair 0.
template <bool kNeighbours, int64_t kPairs, class Row>
OPGRAFT_INLINE Pairs load_pairs(const Row& row, int64_t start, int64_t pair, int64_t count) {
  if constexpr (!kNeighbours)
    return {row.load(0, start + pair, count), row.load(0, start + kPairs + pair, count)};
  const int64_t col = start + 2 * pair, low = min(2 * count, kLanes);
  const Floats loaded[2] = {row.load(0, col, low), row.load(0, col + low, 2 * count - low)};
  Pairs pairs;
  OPGRAFT_UNROLL for (int i = 0; i < kLanes; ++i) {
    pairs.first[i] = loaded[2 * i / kLanes][2 * i % kLanes];
    pairs.second[i] = loaded[2 * i / kLanes][2 * i % kLanes + 1];
  }
  return pairs;
}

template <bool kNeighbours, int64_t kPairs, class Row>
OPGRAFT_INLINE void store_pairs(const Row& row, int64_t start, int64_t pair, int64_t count,
                                Pairs pairs) {
  if constexpr (!kNeighbours) {
    row.store(0, start + pair, count, pairs.first);
    return row.store(0, start + kPairs + pair, count, pairs.second);
  }
  Floats mixed[2];
  OPGRAFT_UNROLL for (int i = 0; i < kLanes; ++i) {
    mixed[2 * i / kLanes][2 * i % kLanes] = pairs.first[i];
    mixed[2 * i / kLanes][2 * i % kLanes + 1] = pairs.second[i];
  }
  const int64_t col = start + 2 * pair, low = min(2 * count, kLanes);
  row.store(0, col, low, mixed[0]);
  row.store(0, col + low, 2 * count - low, mixed[1]);
}

template <class Config, class Row>
OPGRAFT_INLINE Pairs load_cache(const Row& row, int64_t pair, int64_t count) {
  if (row.cols != Config::pairs)
    return load_pairs<Config::writes_neighbours, Config::pairs>(row, 0, pair, count);
  const Floats shared = row.load(0, pair, count);
  return {shared, shared};
}

template <class From, class To>
OPGRAFT_INLINE void copy(const From& from, const To& to, int64_t begin, int64_t end) {
  if constexpr (std::is_same_v<typename From::Element, typename To::Element>)
    for (int64_t col = begin; col < end; ++col) *to.at(0, col) = *from.at(0, col);
  else
    for_each_vector(begin, end, [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
      to.store(0, col, count, from.load(0, col, count));
    });
}

template <int64_t kStart, class Out, class X, class Cos, class Sin>
struct Rotation {
  Out out;
  X x;
  Cos cos;
  Sin sin;

  template <class Config>
  void run(int64_t row) const {
    const auto to = out.row(row);
    const auto from = x.row(row);
    const auto cosines = cos.row(row);
    const auto sines = sin.row(row);
    for_each_vector(0, Config::pairs, [&](int64_t pair, int64_t count) OPGRAFT_LAMBDA {
      const Pairs v = load_pairs<Config::reads_neighbours, Config::pairs>(from, kStart, pair, count);
      const Pairs c = load_cache<Config>(cosines, pair, count);
      const Pairs s = load_cache<Config>(sines, pair, count);
      const Pairs rotated = {v.first * c.first + float(Config::first_sign) * v.second * s.first,
                             v.second * c.second + float(Config::second_sign) * v.first * s.second};
      store_pairs<Config::writes_neighbours, Config::pairs>(to, kStart, pair, count, rotated);
    });
    copy(from, to, 0, kStart);
    copy(from, to, kStart + 2 * Config::pairs, to.cols);
  }
};

template <int64_t kStart, class... Tensors>
Rotation<kStart, Tensors...> rotation(Tensors... tensors) {
  return {tensors...};
}

// The rows of all tensors are numbered one after another.
template <class Config, class... Rotations>
Status rotate_rows(const Config& config, Rotations... rotations) {
  static_assert(Config::tile_tokens == 1);
  const int64_t rows = (rotations.out.rows() + ...);
  return for_each_tile(config, {rows, 1}, [&](int64_t row, int64_t) {
    auto run = [&](const auto& one) OPGRAFT_LAMBDA {
      if (row >= 0 && row < one.out.rows()) one.template run<Config>(row);
      row -= one.out.rows();
    };
    (run(rotations), ...);
  });
}

}  // namespace opgraft
