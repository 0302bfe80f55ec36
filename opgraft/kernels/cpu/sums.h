// The sums of one tile of a linear layer, for either layout of its weight.
#pragma once

#include "call.h"

namespace opgraft {

// A step along the input channels widens both sides and multiplies them in fp32.
struct WidenedStep {
  using Vector = Floats;
  static constexpr int kChannels = kLanes;
  template <class M>
  static OPGRAFT_INLINE Floats load(const M& matrix, int64_t row, int64_t col, int64_t count) {
    return matrix.load(row, col, count);
  }
  static OPGRAFT_INLINE Floats add_products(Floats sum, Floats a, Floats b) { return sum + a * b; }
};

// Or it leaves bf16 in pairs, as the dot instruction takes them.
struct PairedStep {
  using Vector = Words;
  static constexpr int kChannels = 2 * kLanes;
  template <class M>
  static OPGRAFT_INLINE Words load(const M& matrix, int64_t row, int64_t col, int64_t count) {
    return matrix.template read<Words>(row, col, count);
  }
  static OPGRAFT_INLINE Floats add_products(Floats sum, Words a, Words b) {
    return add_pair_products(sum, a, b);
  }
};

// The activation, converted once for all tiles: dense, aligned, and padded with zeros. The rows of a
// block of `kBlock` tokens take turns, a vector each, so that the block is one run of memory.
template <class Step, int kBlock = 1>
class Staged {
 public:
  using Vector = typename Step::Vector;

  // The pitch is odd so that rows do not all land in the same cache sets.
  explicit Staged(const Layout& x)
      : cols_(x.cols),
        pitch_(ceil_div(x.cols, Step::kChannels) | 1),
        vectors_(ceil_div(x.rows, kBlock) * kBlock * pitch_) {}

  template <class X>
  Status fill(ParallelFor parallel_for, const X& x) {
    if (!vectors_) return kOutOfMemory;
    // A short last block is read up to a power of two.
    int64_t rows = x.rows;
    while (rows % kBlock & (rows % kBlock - 1)) ++rows;
    return for_each_row(parallel_for, rows, [&](int64_t token) {
      Vector* vector = row(token);
      for_each_vector<Step::kChannels>(0, x.cols, [&](int64_t k, int64_t count) OPGRAFT_LAMBDA {
        *vector = token < x.rows ? Step::load(x, token, k, count) : Vector{};
        vector += kBlock;
      });
    });
  }

  int64_t cols() const { return cols_; }
  Vector* row(int64_t token) const {
    return vectors_.data() + token / kBlock * kBlock * pitch_ + token % kBlock;
  }

 private:
  int64_t cols_, pitch_;
  Buffer<Vector> vectors_;
};

struct Tile {
  int64_t token, tokens, channel, channels;

  // Calls `body(t, c, row, col, count)` for each vector, by its place in the tile and in the result.
  template <class Body>
  OPGRAFT_INLINE void for_each(int64_t first_row, Body body) const {
    for (int64_t t = 0; t < tokens; ++t)
      for_each_vector(0, channels, [&](int64_t c, int64_t count) OPGRAFT_LAMBDA {
        body(t, c, first_row + token + t, channel + c, count);
      });
  }
};

// Fetches the next block of `kRows` rows while this one is read, `kBytes` of each at a time. It goes
// in the order of the addresses, so the memory sees one stream that runs on from tile to tile.
template <int kRows, int kBytes>
class NextRows {
 public:
  // AMD's cores gain most from the first level. Intel's need the second, `distance` further on.
  template <class Weight>
  OPGRAFT_INLINE NextRows(const Weight& weight, int64_t row, int64_t distance)
      : near_(uintptr_t(weight.at(max(min(row + kRows, weight.rows - kRows), 0), 0))) {
    const int64_t row_bytes = weight.row_stride * sizeof(*weight.data);
    const bool rows_touch = weight.row_stride == weight.cols;
    apart_ = rows_touch ? kBytes : row_bytes, step_ = rows_touch ? kRows * kBytes : kBytes;
    far_ = rows_touch ? min(distance, max(weight.rows - row - 2 * kRows, 0) * row_bytes) : 0;
  }

  OPGRAFT_INLINE void prefetch_step() {
    OPGRAFT_UNROLL for (int row = 0; row < kRows; ++row) {
      const void* line = reinterpret_cast<const void*>(near_ + row * apart_);
      prefetch<kFirstLevel>(line, 0), prefetch<kSecondLevel>(line, far_);
    }
    near_ += step_;
  }

 private:
  uintptr_t near_;
  int64_t far_, apart_, step_;
};

// kTokens x Config::register_channels dot products, all held in registers, for the weight rows from
// `channel` on. Tokens that do not fill the block go to a smaller one.
template <class Config, class Step, int kTokens, class Weight>
void dot_block(const Staged<Step>& x, const Weight weight, int64_t token, int64_t tokens,
               int64_t channel, float* sums, int64_t pitch) {
  if constexpr (kTokens > 1)
    if (tokens < kTokens)
      return dot_block<Config, Step, kTokens - 1>(x, weight, token, tokens, channel, sums, pitch);

  constexpr int kChannels = Config::register_channels;
  // Rows past the end repeat the last one, and are never stored.
  int64_t rows[kChannels];
  OPGRAFT_UNROLL for (int c = 0; c < kChannels; ++c) rows[c] = min(channel + c, weight.rows - 1);

  Floats acc[kTokens][kChannels] = {};
  auto step = [&](int64_t k, int64_t count) OPGRAFT_LAMBDA {
    typename Step::Vector w[kChannels];
    OPGRAFT_UNROLL for (int c = 0; c < kChannels; ++c) w[c] = Step::load(weight, rows[c], k, count);
    OPGRAFT_UNROLL for (int t = 0; t < kTokens; ++t) {
      const auto activation = x.row(token + t)[uint64_t(k) / Step::kChannels];
      OPGRAFT_UNROLL for (int c = 0; c < kChannels; ++c)
        acc[t][c] = Step::add_products(acc[t][c], w[c], activation);
    }
  };
  constexpr int kLine = Config::cache_line_bytes / sizeof(*weight.data);
  constexpr int kStride = kLine > Step::kChannels ? kLine : Step::kChannels;
  NextRows<kChannels, kStride * sizeof(*weight.data)> next(weight, channel, Config::prefetch_bytes);
  int64_t k = 0;
  for (; k + kStride <= weight.cols; k += kStride) {
    next.prefetch_step();
    OPGRAFT_UNROLL for (int i = 0; i < kStride; i += Step::kChannels) step(k + i, Step::kChannels);
  }
  for_each_vector<Step::kChannels>(k, weight.cols, step);

  OPGRAFT_UNROLL for (int t = 0; t < kTokens; ++t)
    OPGRAFT_UNROLL for (int c = 0; c < kChannels; ++c) {
      const Floats lanes = acc[t][c];
      sums[t * pitch + c] = sum_lanes(&lanes);
    }
}

// For a weight [out, in] whose input channels touch in memory: a dot product for each output.
template <class Config, class StepKind>
struct DotRows {
  using Step = StepKind;
  using Activation = Staged<Step>;
  static constexpr int kChannelStep = 1;
  float* sums;
  int64_t pitch;

  static int64_t padded(const Tile& tile) { return tile.channels + Config::register_channels; }
  static int64_t bytes(const Tile& tile) { return tile.tokens * padded(tile) * sizeof(float); }
  DotRows(void* memory, const Tile& tile) : sums((float*)memory), pitch(padded(tile)) {}

  template <class Weight>
  void fill(const Activation& x, const Weight& weight, const Tile& tile) {
    for (int64_t c = 0; c < tile.channels; c += Config::register_channels)
      for (int64_t t = 0; t < tile.tokens; t += Config::register_tokens)
        dot_block<Config, Step, Config::register_tokens>(x, weight, tile.token + t, tile.tokens - t,
                                                         tile.channel + c, sums + t * pitch + c,
                                                         pitch);
  }

  OPGRAFT_INLINE Floats vector(int64_t t, int64_t c, int64_t count) {
    return Matrix<fp32, true>{{}, sums + t * pitch}.load(0, c, count);
  }
};

// For a weight [in, out] whose output channels touch in memory: each row, scaled by its activation,
// is added to sums that stay in the first-level cache. Wide tiles keep the reads sequential.
template <class Config>
struct AddRows {
  using Activation = Staged<WidenedStep>;
  static constexpr int kChannelStep = 1;
  Floats (*__restrict sums)[Config::tile_tokens];

  static int64_t bytes(const Tile& tile) { return ceil_div(tile.channels, kLanes) * sizeof *sums; }
  AddRows(void* memory, const Tile& tile) : sums((Floats(*)[Config::tile_tokens])memory) {
    std::memset(memory, 0, bytes(tile));
  }

  OPGRAFT_INLINE Floats vector(int64_t t, int64_t c, int64_t) { return sums[c / kLanes][t]; }

  template <class Weight>
  void fill(const Activation& staged, const Weight weight, const Tile tile) {
    const int64_t token = tile.token, tokens = tile.tokens;
    const int64_t channel = tile.channel, channels = tile.channels;
    const int64_t ahead = Config::register_rows * weight.row_stride * sizeof(*weight.data);
    auto add = [&](int64_t k, auto row_count) OPGRAFT_LAMBDA {
      constexpr int kRows = decltype(row_count)::value;
      float scales[Config::tile_tokens][kRows];
      for (int64_t t = 0; t < tokens; ++t)
        std::memcpy(scales[t], reinterpret_cast<const float*>(staged.row(token + t)) + k,
                    sizeof scales[t]);
      for_each_vector(0, channels, [&](int64_t c, int64_t count) OPGRAFT_LAMBDA {
        Floats w[kRows];
        OPGRAFT_UNROLL for (int r = 0; r < kRows; ++r) {
          prefetch(weight.at(k + r, channel + c), ahead);
          w[r] = weight.load(k + r, channel + c, count);
        }
        for (int64_t t = 0; t < (Config::tile_tokens == 1 ? 1 : tokens); ++t) {
          Floats sum = sums[uint64_t(c) / kLanes][t];
          OPGRAFT_UNROLL for (int r = 0; r < kRows; ++r) sum += w[r] * scales[t][r];
          sums[uint64_t(c) / kLanes][t] = sum;
        }
      });
    };
    int64_t k = 0;
    for (; k + Config::register_rows <= weight.rows; k += Config::register_rows)
      add(k, std::integral_constant<int, Config::register_rows>{});
    for (; k < weight.rows; ++k) add(k, std::integral_constant<int, 1>{});
  }
};

}  // namespace opgraft
