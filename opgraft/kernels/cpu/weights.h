// How linear kernels read a weight: a type for each format and layout.
//
// `DotRows` takes any type with the `rows`, `cols`, `row_stride`, `data`, `at` and `load` of a
// `Matrix`. `BlockPanels` takes one with `stage` and `ahead`, and reads strips of two vectors.
#pragma once

#include "call.h"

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

// `stage` widens the input channels [k, k + size_k) of the strip at `channel`, and `ahead` says
// what the call after it will read.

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
  void stage(int64_t k, int64_t size_k, int64_t channel, Floats (*strip)[2]) const {
    const Matrix<T, true> rows{{size_k, kStrip, kPanel, 1}, const_cast<T*>(at(k, channel))};
    for (int64_t i = 0; i < size_k; ++i)
      OPGRAFT_UNROLL for (int v = 0; v < 2; ++v) strip[i][v] = rows.load(i, v * kLanes, kLanes);
  }
  Ahead ahead(int64_t k, int64_t size_k, int64_t channel) const {
    return {uintptr_t(at(k + size_k, channel)), kPanel * sizeof(T)};
  }
};

template <class Weight>
struct InOut {
  Weight weight;

  void stage(int64_t k, int64_t size_k, int64_t channel, Floats (*strip)[2]) const {
    const Weight rows = weight;
    for (int64_t i = 0; i < size_k; ++i) {
      strip[i][1] = Floats{};
      for_each_vector(channel, min(channel + kStrip, rows.cols),
                      [&](int64_t c, int64_t count)
                          OPGRAFT_LAMBDA { strip[i][c != channel] = rows.load(k + i, c, count); });
    }
  }
  Ahead ahead(int64_t k, int64_t size_k, int64_t channel) const {
    const auto* next =
        k + size_k < weight.rows ? weight.at(k + size_k, channel) : weight.at(0, channel + kStrip);
    return {uintptr_t(next), weight.row_stride * int64_t(sizeof *next)};
  }
};

template <class Weight>
struct OutIn {
  Weight weight;

  // It fills `strip` up to a whole number of vectors. Rows past the end repeat the last one.
  void stage(int64_t k, int64_t size_k, int64_t channel, Floats (*strip)[2]) const {
    const Weight rows = weight;
    for (int v = 0; v < 2; ++v)
      for_each_vector(0, size_k, [&](int64_t i, int64_t count) OPGRAFT_LAMBDA {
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

// The stored matrix has a row for each panel.
template <class Weight, int kPanel = 32>
Packed<typename Weight::Element, kPanel> panels(Weight stored) {
  return {stored.data, stored.cols / kPanel};
}
template <class Weight>
InOut<Weight> in_out(Weight weight) { return {weight}; }
template <class Weight>
OutIn<Weight> out_in(Weight weight) { return {weight}; }

}  // namespace opgraft
