// The sums of one tile as outer products: a few activations, each times a strip of output channels.
// A strip is two vectors wide. A panel is the same on every CPU, and holds whole strips.
#pragma once

#include "lanes.h"
#include "sums.h"

namespace opgraft {

constexpr int kStrip = 2 * kLanes;

// Memory that will be needed next: a piece for each input channel.
struct Ahead {
  uintptr_t address;
  int64_t stride;
};

template <int kHalf, int... kLane>
OPGRAFT_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane % 2 * kLanes + (kHalf * kLanes + kLane) / 2)...>(a, b);
}

// Of `a` and `b`, the lower or the upper halves, lane by lane in turns.
template <int kHalf>
OPGRAFT_INLINE Floats interleave(Floats a, Floats b) {
  return interleave<kHalf>(a, b, EachLane{});
}

OPGRAFT_INLINE void transpose(Floats (&rows)[kLanes]) {
  OPGRAFT_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Floats mixed[kLanes];
    OPGRAFT_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2]);
      mixed[2 * i + 1] = interleave<1>(rows[i], rows[i + kLanes / 2]);
    }
    OPGRAFT_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

// There are three layouts of a weight. `stage` widens the input channels [k, k + depth) of the
// strip at `channel`, and `ahead` says what the call after it will read.

// [panel][input channel][kPanel output channels], with zeros past the last one.
template <class T, int kPanel>
struct Packed {
  using Element = T;
  static constexpr int kWidth = kPanel;
  static_assert(kPanel % kStrip == 0);
  const T* data;
  int64_t inputs;

  OPGRAFT_INLINE const T* at(int64_t k, int64_t channel) const {
    return data + (channel / kPanel * inputs + k) * kPanel + channel % kPanel;
  }
  void stage(int64_t k, int64_t depth, int64_t channel, Floats (*strip)[2]) const {
    const Matrix<T, true> rows{{depth, kStrip, kPanel, 1}, const_cast<T*>(at(k, channel))};
    for (int64_t i = 0; i < depth; ++i)
      OPGRAFT_UNROLL for (int v = 0; v < 2; ++v) strip[i][v] = rows.load(i, v * kLanes, kLanes);
  }
  Ahead ahead(int64_t k, int64_t depth, int64_t channel) const {
    return {uintptr_t(at(k + depth, channel)), kPanel * sizeof(T)};
  }
};

template <class Weight>
struct InOut {
  Weight weight;

  void stage(int64_t k, int64_t depth, int64_t channel, Floats (*strip)[2]) const {
    const Weight rows = weight;
    for (int64_t i = 0; i < depth; ++i) {
      strip[i][1] = Floats{};
      for_each_vector(channel, min(channel + kStrip, rows.cols),
                      [&](int64_t c, int64_t count)
                          OPGRAFT_LAMBDA { strip[i][c != channel] = rows.load(k + i, c, count); });
    }
  }
  Ahead ahead(int64_t k, int64_t depth, int64_t channel) const {
    const auto* next =
        k + depth < weight.rows ? weight.at(k + depth, channel) : weight.at(0, channel + kStrip);
    return {uintptr_t(next), weight.row_stride * int64_t(sizeof *next)};
  }
};

template <class Weight>
struct OutIn {
  Weight weight;

  // It fills `strip` up to a whole number of vectors. Rows past the end repeat the last one.
  void stage(int64_t k, int64_t depth, int64_t channel, Floats (*strip)[2]) const {
    const Weight rows = weight;
    for (int v = 0; v < 2; ++v)
      for_each_vector(0, depth, [&](int64_t i, int64_t count) OPGRAFT_LAMBDA {
        Floats square[kLanes];
        OPGRAFT_UNROLL for (int c = 0; c < kLanes; ++c)
          square[c] = rows.load(min(channel + v * kLanes + c, rows.rows - 1), k + i, count);
        transpose(square);
        OPGRAFT_UNROLL for (int c = 0; c < kLanes; ++c) strip[i + c][v] = square[c];
      });
  }
  // The rows of the next strip are one run of memory, and this is an equal share of it.
  Ahead ahead(int64_t k, int64_t, int64_t channel) const {
    return {uintptr_t(weight.at(channel + kStrip, k * kStrip)), kStrip * sizeof *weight.data};
  }
};

template <int kPanel, class Weight>
Packed<typename Weight::Element, kPanel> packed(Weight panels) {
  return {panels.data, panels.cols / kPanel};
}
template <class Weight>
InOut<Weight> in_out(Weight weight) { return {weight}; }
template <class Weight>
OutIn<Weight> out_in(Weight weight) { return {weight}; }

// Calls `body` with the least of kRows, and the powers of two below it, that covers `tokens`.
template <int kRows, class Body>
OPGRAFT_INLINE void with_rows(int64_t tokens, Body body) {
  if constexpr (kRows > 1) {
    constexpr int kFewer = 1 << (31 - __builtin_clz(kRows - 1));
    if (tokens <= kFewer) return with_rows<kFewer>(tokens, body);
  }
  body(std::integral_constant<int, kRows>{});
}

// Adds one input channel's products. `x` points at that channel in a block of a `Staged`.
template <int kRows, int kVectors>
OPGRAFT_INLINE void add_outer_product(const float* x, const Floats (&weights)[kVectors],
                                      Floats (&sums)[kRows][kVectors]) {
  OPGRAFT_UNROLL for (int r = 0; r < kRows; ++r)
    OPGRAFT_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += x[r * kLanes] * weights[v];
}

template <class Config>
struct PanelSums {
  static constexpr int kBlock = Config::register_tokens, kChannelStep = Config::panel_channels;
  static_assert(Config::tile_tokens % kBlock == 0 && Config::tile_channels % kChannelStep == 0);
  using Activation = Staged<WidenedStep, kBlock>;
  Floats sums[Config::tile_channels / kStrip][Config::tile_tokens][2];

  OPGRAFT_INLINE Floats vector(int64_t t, int64_t c, int64_t) {
    return sums[uint64_t(c) / kStrip][t][uint64_t(c) / kLanes % 2];
  }
};

// For few tokens: packed weights go from memory straight into registers.
template <class Config>
struct AddPanels : PanelSums<Config> {
  using PanelSums<Config>::kBlock;

  template <class X, class Weight>
  void fill(const X& x, const Weight& weight, const Tile& tile) {
    for (int64_t t = 0; t < tile.tokens; t += kBlock)
      with_rows<kBlock>(tile.tokens - t, [&](auto rows) {
        // Fewer rows leave registers for more strips.
        constexpr int kStrips = min(kBlock / rows, Config::tile_channels / kStrip);
        for (int64_t c = 0; c < tile.channels; c += kStrips * kStrip)
          add<rows, kStrips>(x.row(tile.token + t), weight, tile, t, c);
      });
  }

  template <int kRows, int kStrips, class Weight>
  OPGRAFT_APART void add(const Floats* x, const Weight weight, const Tile& tile, int64_t t,
                         int64_t c) {
    if constexpr (kStrips > 1)
      if (c + (kStrips - 1) * kStrip >= tile.channels)
        return add<kRows, kStrips - 1>(x, weight, tile, t, c);

    using T = typename Weight::Element;
    // A shift and a mask widen bf16 in half the steps, into its even and its odd channels.
    constexpr bool kByParity = std::is_same_v<T, bf16>;
    Matrix<T, true> strips[kStrips];
    for (int s = 0; s < kStrips; ++s)
      strips[s] = {{0, 0, Weight::kWidth, 1},
                   const_cast<T*>(weight.at(0, tile.channel + c + s * kStrip))};
    Floats acc[kRows][2 * kStrips] = {};
    for (int64_t first = 0; first < weight.inputs; first += kLanes, x += kBlock)
      for (int64_t i = 0, count = min(kLanes, weight.inputs - first); i < count; ++i) {
        Floats w[2 * kStrips];
        OPGRAFT_UNROLL for (int s = 0; s < kStrips; ++s) {
          prefetch(strips[s].at(first + i, 0), Config::prefetch_bytes);
          if constexpr (kByParity) {
            const Words pairs = strips[s].template read<Words>(first + i, 0, kStrip);
            w[2 * s] = (Floats)(pairs << 16), w[2 * s + 1] = (Floats)(pairs & 0xffff0000);
          } else {
            OPGRAFT_UNROLL for (int v = 0; v < 2; ++v)
              w[2 * s + v] = strips[s].load(first + i, v * kLanes, kLanes);
          }
        }
        add_outer_product(reinterpret_cast<const float*>(x) + i, w, acc);
      }
    OPGRAFT_UNROLL for (int r = 0; r < kRows; ++r)
      OPGRAFT_UNROLL for (int s = 0; s < kStrips; ++s) {
        const Floats a = acc[r][2 * s], b = acc[r][2 * s + 1];
        Floats(&out)[2] = this->sums[c / kStrip + s][t + r];
        out[0] = kByParity ? interleave<0>(a, b) : a;
        out[1] = kByParity ? interleave<1>(a, b) : b;
      }
  }
};

// For many tokens: a piece of a strip is widened once, into the first-level cache, for all of them.
template <class Config>
struct BlockPanels : PanelSums<Config> {
  using PanelSums<Config>::kBlock;
  static_assert(Config::depth % kLanes == 0);

  template <class X, class Weight>
  void fill(const X& x, const Weight& weight, const Tile& tile) {
    Floats strip[Config::depth][2];
    const int64_t fetches = ceil_div(kLanes, ceil_div(tile.tokens, kBlock));
    for (int64_t k = 0; k < x.cols(); k += Config::depth)
      for (int64_t c = 0; c < tile.channels; c += kStrip) {
        const int64_t depth = min(Config::depth, x.cols() - k);
        weight.stage(k, depth, tile.channel + c, strip);
        Ahead ahead = weight.ahead(k, depth, tile.channel + c);
        for (int64_t t = 0; t < tile.tokens; t += kBlock)
          with_rows<kBlock>(tile.tokens - t, [&](auto rows) {
            const Floats* block = x.row(tile.token + t) + k / kLanes * kBlock;
            add<rows>(block, strip, depth, k > 0, this->sums[c / kStrip] + t, ahead, fetches);
          });
      }
  }

  // Between its products it prefetches `fetches` pieces of what lies ahead.
  template <int kRows>
  static OPGRAFT_APART void add(const Floats* x, const Floats (*strip)[2], int64_t depth,
                                bool goes_on, Floats (*sums)[2], Ahead& ahead, int64_t fetches) {
    Floats acc[kRows][2] = {};
    Ahead next = ahead;
    for_each_vector(0, depth, [&](int64_t first, int64_t count) OPGRAFT_LAMBDA {
      for (int64_t i = 0; i < fetches; ++i, next.address += next.stride)
        __builtin_prefetch(reinterpret_cast<void*>(next.address), 0, 2);
      _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; ++i)
        add_outer_product(reinterpret_cast<const float*>(x) + i, strip[first + i], acc);
      x += kBlock;
    });
    ahead = next;
    OPGRAFT_UNROLL for (int r = 0; r < kRows; ++r)
      OPGRAFT_UNROLL for (int v = 0; v < 2; ++v)
        sums[r][v] = goes_on ? sums[r][v] + acc[r][v] : acc[r][v];
  }
};

}  // namespace opgraft
