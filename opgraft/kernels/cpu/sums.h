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

// Fetches a block of `kRows` rows, as many bytes at a time as a step along one reads of all. It goes
// in the order of the addresses, so the memory sees one stream that runs on from tile to tile.
template <int kRows, int kBytes, int kLineBytes>
class RowsAhead {
 public:
  template <class Weight>
  OPGRAFT_INLINE RowsAhead(const Weight& weight, int64_t row)
      : next_(uintptr_t(weight.at(max(min(row, weight.rows - kRows), 0), 0))) {
    const bool rows_touch = weight.row_stride == weight.cols;
    apart_ = rows_touch ? kBytes : weight.row_stride * sizeof(*weight.data);
    step_ = rows_touch ? kRows * kBytes : kBytes;
  }

  template <Cache kInto>
  OPGRAFT_INLINE void prefetch_step() {
    OPGRAFT_UNROLL for (int row = 0; row < kRows; ++row)
      OPGRAFT_UNROLL for (int byte = 0; byte < kBytes; byte += kLineBytes)
        prefetch<kInto>(reinterpret_cast<const void*>(next_ + row * apart_), byte);
    next_ += step_;
  }

 private:
  uintptr_t next_;
  int64_t apart_, step_;
};

// In rows: of the prefetches into the first-level cache, and into the second.
struct Distances {
  int64_t near, far;
};

// kTokens x Config::register_channels dot products, all held in registers, for the weight rows from
// `channel` on. Tokens that do not fill the block go to a smaller one.
template <class Config, class Step, int kTokens, class Weight>
OPGRAFT_INLINE void dot_block(const typename Step::Vector* x, const Weight weight, int64_t tokens,
                              int64_t channel, Distances ahead, float* sums, int64_t pitch) {
  if constexpr (kTokens > 1)
    if (tokens < kTokens)
      return dot_block<Config, Step, kTokens - 1>(x, weight, tokens, channel, ahead, sums, pitch);

  constexpr int kChannels = Config::register_channels;
  // Four independent sums hide the latency of a product. A smaller block splits each of its own.
  constexpr int kParts = ceil_div(4, Config::register_tokens * kChannels);
  // Rows past the end repeat the last one, and are never stored.
  int64_t rows[kChannels];
  OPGRAFT_UNROLL for (int c = 0; c < kChannels; ++c) rows[c] = min(channel + c, weight.rows - 1);

  Floats acc[kParts][kTokens][kChannels] = {};
  auto step = [&](int part, int64_t k, int64_t count) OPGRAFT_LAMBDA {
    typename Step::Vector w[kChannels];
    OPGRAFT_UNROLL for (int c = 0; c < kChannels; ++c) w[c] = Step::load(weight, rows[c], k, count);
    OPGRAFT_UNROLL for (int t = 0; t < kTokens; ++t) {
      const auto activation = x[t];
      OPGRAFT_UNROLL for (int c = 0; c < kChannels; ++c)
        acc[part][t][c] = Step::add_products(acc[part][t][c], w[c], activation);
    }
    x += Config::tile_tokens;
  };
  constexpr int kSize = sizeof(*weight.data), kLine = Config::cache_line_bytes;
  constexpr int kSteps = kParts * ceil_div(kLine / kSize, kParts * Step::kChannels);
  constexpr int kStride = kSteps * Step::kChannels;
  RowsAhead<kChannels, kStride * kSize, kLine> near(weight, channel + ahead.near),
      far(weight, channel + ahead.far);
  auto prefetch_step = [&]() OPGRAFT_LAMBDA {
    near.template prefetch_step<kFirstLevel>();
    if constexpr (Config::l2_prefetch_bytes > 0) far.template prefetch_step<kSecondLevel>();
  };
  int64_t k = 0;
  for (; k + kStride <= weight.cols; k += kStride) {
    prefetch_step();
    OPGRAFT_UNROLL for (int i = 0; i < kSteps; ++i)
      step(i % kParts, k + i * Step::kChannels, Step::kChannels);
  }
  if (k < weight.cols) prefetch_step();
  for_each_vector<Step::kChannels>(k, weight.cols, [&](int64_t k, int64_t count)
                                                       OPGRAFT_LAMBDA { step(0, k, count); });

  OPGRAFT_UNROLL for (int t = 0; t < kTokens; ++t)
    OPGRAFT_UNROLL for (int c = 0; c < kChannels; ++c) {
      Floats lanes = acc[0][t][c];
      OPGRAFT_UNROLL for (int part = 1; part < kParts; ++part) lanes += acc[part][t][c];
      sums[t * pitch + c] = sum_lanes(&lanes);
    }
}

// For a weight [out, in] whose input channels touch in memory: a dot product for each output.
template <class Config, class StepKind>
struct DotRows {
  using Step = StepKind;
  using Activation = Staged<Step, Config::tile_tokens>;
  static constexpr int kChannelStep = 1;
  float* sums;
  int64_t pitch;

  static int64_t padded(const Tile& tile) { return tile.channels + Config::register_channels; }
  static int64_t bytes(const Tile& tile) { return tile.tokens * padded(tile) * sizeof(float); }
  DotRows(void* memory, const Tile& tile) : sums((float*)memory), pitch(padded(tile)) {}

  template <class Weight>
  OPGRAFT_APART void fill(const Activation& x, const Weight weight, const Tile tile) {
    const int64_t row_bytes = max(weight.cols, 1) * sizeof(*weight.data);
    const int64_t near = Config::register_channels + Config::prefetch_bytes / row_bytes;
    const Distances ahead = {near, near + ceil_div(Config::l2_prefetch_bytes, row_bytes)};
    for (int64_t c = 0; c < tile.channels; c += Config::register_channels)
      for (int64_t t = 0; t < tile.tokens; t += Config::register_tokens)
        dot_block<Config, Step, Config::register_tokens>(x.row(tile.token + t), weight,
                                                         tile.tokens - t, tile.channel + c, ahead,
                                                         sums + t * pitch + c, pitch);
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
