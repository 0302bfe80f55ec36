// The sums of one tile as outer products: a few activations, each times a strip of output channels.
// A strip is two vectors wide. A panel is the same on every CPU, and holds whole strips.
#pragma once

#include "sums.h"
#include "weights.h"

namespace opgraft {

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
  static_assert(Config::tile_tokens % kBlock == 0);
  using Activation = Staged<WidenedStep, kBlock>;
  Floats (*sums)[Config::tile_tokens][2];

  static int64_t bytes(const Tile& tile) { return ceil_div(tile.channels, kStrip) * sizeof *sums; }
  PanelSums(void* memory, const Tile&) : sums(decltype(sums)(memory)) {}

  OPGRAFT_INLINE Floats vector(int64_t t, int64_t c, int64_t) {
    return sums[uint64_t(c) / kStrip][t][uint64_t(c) / kLanes % 2];
  }
};

// For few tokens: packed weights go from memory straight into registers.
template <class Config>
struct AddPanels : PanelSums<Config> {
  using PanelSums<Config>::kBlock, PanelSums<Config>::PanelSums;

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
  using PanelSums<Config>::kBlock, PanelSums<Config>::PanelSums;
  static_assert(Config::block_k % kLanes == 0);

  template <class X, class Weight>
  void fill(const X& x, const Weight& weight, const Tile& tile) {
    Floats strip[Config::block_k][2];
    const int64_t fetches = ceil_div(kLanes, ceil_div(tile.tokens, kBlock));
    for (int64_t k = 0; k < x.cols(); k += Config::block_k)
      for (int64_t c = 0; c < tile.channels; c += kStrip) {
        const int64_t size_k = min(Config::block_k, x.cols() - k);
        weight.stage(k, size_k, tile.channel + c, strip);
        Ahead ahead = weight.ahead(k, size_k, tile.channel + c);
        for (int64_t t = 0; t < tile.tokens; t += kBlock)
          with_rows<kBlock>(tile.tokens - t, [&](auto rows) {
            const Floats* block = x.row(tile.token + t) + k / kLanes * kBlock;
            add<rows>(block, strip, size_k, k > 0, this->sums[c / kStrip] + t, ahead, fetches);
          });
      }
  }

  // Between its products it prefetches `fetches` pieces of what lies ahead.
  template <int kRows>
  static OPGRAFT_APART void add(const Floats* x, const Floats (*strip)[2], int64_t size_k,
                                bool goes_on, Floats (*sums)[2], Ahead& ahead, int64_t fetches) {
    Floats acc[kRows][2] = {};
    Ahead next = ahead;
    for_each_vector(0, size_k, [&](int64_t first, int64_t count) OPGRAFT_LAMBDA {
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
