// Attends over a cache block by block, with a softmax that is rescaled as its top score rises.
#pragma once

#include "activations.h"
#include "masks.h"
#include "weights.h"

namespace opgraft {

// exp(score - top). It is exactly zero for a hidden key, also while no key has been seen.
OPGRAFT_INLINE Floats weight_of(Floats scores, Floats top) {
  const Floats below = scores - (top == kNothing ? Floats{} : top);
  return below < -80.0f ? Floats{} : exp(below);
}

// What one query has gathered from a part of the cache.
template <class Config>
struct Gathered {
  static constexpr int64_t kVectors = ceil_div(Config::value_width, kLanes);
  // `top` is the same in every lane, and the lanes of `totals` are still to be added.
  Floats top, totals, sums[kVectors];

  void clear() {
    top = splat(kNothing), totals = Floats{};
    for (Floats& sum : sums) sum = Floats{};
  }

  void add(const Gathered& other) {
    const Floats higher = larger(top, other.top);
    const Floats fade = weight_of(top, higher), other_fade = weight_of(other.top, higher);
    top = higher, totals = totals * fade + other.totals * other_fade;
    for (int64_t v = 0; v < kVectors; ++v) sums[v] = sums[v] * fade + other.sums[v] * other_fade;
  }

  // A score that takes its share of the softmax, and has no value.
  void add_sink(float score) {
    Gathered sink = {splat(score), first_lanes(splat(1), 1, 0), {}};
    sink.totals *= weight_of(sink.top, sink.top);
    add(sink);
  }

  template <class Out>
  void store(const Out out) const {
    float total = sum_lanes(&totals);
    if (Config::empty_is_zero && total == 0) total = 1;
    const bool is_zero = Config::nan_is_zero && !(total > 0);
    for_each_vector(0, Config::value_width, [&](int64_t c, int64_t count) OPGRAFT_LAMBDA {
      out.store(0, c, count, is_zero ? Floats{} : sums[uint64_t(c) / kLanes] / total);
    });
  }
};

// As fp32, padded with zeros.
template <class Config>
struct Query {
  Floats channels[ceil_div(Config::width, kLanes)];
};

template <class Config, int64_t kWidth, class T, bool kDense>
OPGRAFT_INLINE void prefetch_row(const Matrix<T, kDense>& rows, int64_t row) {
  if constexpr (kDense)
    for (int64_t byte = 0; byte < kWidth * int64_t(sizeof(T)); byte += Config::cache_line_bytes)
      prefetch(rows.at(row, 0), byte);
}

// `Config::register_tokens` queries, and a block of at most `Config::block_k` tokens of the cache.
// The pass over each cache prefetches what the next pass reads of the other, so memory never idles.
template <class Config>
struct Block {
  static constexpr int kQueries = Config::register_tokens;
  static_assert(Config::block_k % kLanes == 0);
  Extent cached;
  // First the products of the queries with the keys, and then the softmax's weights.
  Floats weights[kQueries][Config::block_k / kLanes];
  Floats fades[kQueries];

  template <class Keys, class Values>
  OPGRAFT_APART void multiply(const Query<Config>* __restrict queries, const Keys keys,
                              const Values values) {
    const auto [first, end] = cached;
    for (int64_t start = first; start < end; start += kLanes) {
      Floats products[kQueries][kLanes];
      const int64_t rows = min(kLanes, end - start);
      for (int64_t row = 0; row < rows; ++row) {
        prefetch_row<Config, Config::value_width>(values, start + row);
        Floats sums[kQueries] = {};
        for_each_vector(0, Config::width, [&](int64_t c, int64_t count) OPGRAFT_LAMBDA {
          const Floats key = keys.load(start + row, c, count);
          OPGRAFT_UNROLL for (int q = 0; q < kQueries; ++q)
            sums[q] += key * queries[q].channels[uint64_t(c) / kLanes];
        });
        OPGRAFT_UNROLL for (int q = 0; q < kQueries; ++q) products[q][row] = sums[q];
      }
      for (int q = 0; q < kQueries; ++q) {
        for (int64_t row = rows; row < kLanes; ++row) products[q][row] = Floats{};
        weights[q][uint64_t(start - first) / kLanes] = sum_each(products[q]);
      }
    }
  }

  // For many queries the keys are transposed once, and then no product has lanes to add up.
  template <class Keys, class Values, class Turned>
  static OPGRAFT_APART void turn(const Keys keys, const Values values, Extent rows,
                                 Turned& turned) {
    for (int64_t row = rows.first; row < rows.end; ++row)
      prefetch_row<Config, Config::value_width>(values, row);
    for (int v = 0; v < Config::block_k / kLanes; ++v)
      for_each_vector(0, Config::width, [&](int64_t c, int64_t count) OPGRAFT_LAMBDA {
        Floats square[kLanes];
        OPGRAFT_UNROLL for (int i = 0; i < kLanes; ++i)
          square[i] = keys.load(min(rows.first + v * kLanes + i, rows.end - 1), c, count);
        transpose(square);
        OPGRAFT_UNROLL for (int i = 0; i < kLanes; ++i) turned[c + i][v] = square[i];
      });
  }

  template <class Turned>
  OPGRAFT_APART void multiply(const Query<Config>* __restrict queries, const Turned& turned) {
    constexpr int kVectors = Config::block_k / kLanes;
    Floats sums[kQueries][kVectors] = {};
    _Pragma("GCC unroll 2") for (int64_t c = 0; c < Config::width; ++c)
      OPGRAFT_UNROLL for (int q = 0; q < kQueries; ++q)
        OPGRAFT_UNROLL for (int v = 0; v < kVectors; ++v)
          sums[q][v] += turned[c][v] * reinterpret_cast<const float*>(queries[q].channels)[c];
    OPGRAFT_UNROLL for (int q = 0; q < kQueries; ++q)
      OPGRAFT_UNROLL for (int v = 0; v < kVectors; ++v) weights[q][v] = sums[q][v];
  }

  // `scored(products, start)` gives the scores of a vector of keys.
  template <class Scored>
  OPGRAFT_INLINE void weigh(int query, Gathered<Config>& gathered, const Scored scored) {
    const auto [first, end] = cached;
    const int64_t vectors = ceil_div(end - first, kLanes);
    Floats* scores = weights[query];
    Floats top = gathered.top, totals = {};
    for (int64_t v = 0, start = first; v < vectors; ++v, start += kLanes) {
      scores[v] = first_lanes(scored(scores[v], start), end - start, kNothing);
      top = larger(scores[v], top);
    }
    top = largest(top);
    for (int64_t v = 0; v < vectors; ++v) totals += scores[v] = weight_of(scores[v], top);
    fades[query] = weight_of(gathered.top, top);
    gathered.top = top, gathered.totals = gathered.totals * fades[query] + totals;
  }

  // `last` is the last token whose key is worth prefetching, or negative.
  template <class Keys, class Values>
  OPGRAFT_APART void add_values(Gathered<Config>* gathered, const Keys keys, const Values values,
                                int64_t last) const {
    constexpr int64_t kStrip = Config::register_vectors * kLanes;
    constexpr int64_t kRest = Config::value_width % kStrip, kWhole = Config::value_width - kRest;
    for (int64_t channel = 0; channel < kWhole; channel += kStrip)
      add_strip<kStrip>(gathered, keys, values, last, channel);
    if constexpr (kRest > 0) add_strip<kRest>(gathered, keys, values, last, kWhole);
  }

 private:
  template <int64_t kChannels, class Keys, class Values>
  OPGRAFT_INLINE void add_strip(Gathered<Config>* gathered, const Keys keys, const Values values,
                                int64_t last, int64_t channel) const {
    constexpr int kVectors = ceil_div(kChannels, kLanes);
    const auto [first, end] = cached;
    Floats sums[kQueries][kVectors] = {};
    for (int64_t row = first; row < end; ++row) {
      if (channel == 0 && last >= 0)
        prefetch_row<Config, Config::width>(keys, min(row + Config::block_k, last));
      OPGRAFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t c = v * kLanes;
        const Floats value = values.load(row, channel + c, min(kLanes, kChannels - c));
        OPGRAFT_UNROLL for (int q = 0; q < kQueries; ++q)
          sums[q][v] += value * reinterpret_cast<const float*>(weights[q])[row - first];
      }
    }
    OPGRAFT_UNROLL for (int q = 0; q < kQueries; ++q)
      OPGRAFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats& sum = gathered[q].sums[uint64_t(channel) / kLanes + v];
        sum = sum * fades[q] + sums[q][v];
      }
  }
};

}  // namespace opgraft
