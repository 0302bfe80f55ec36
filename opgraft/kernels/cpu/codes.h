// The sums of one tile of a linear layer with a quantised weight.
//
// Whole blocks of codes are decoded from vector loads. What they leave, which may be all of the
// weight, is computed from its formula.
#pragma once

#include "sums.h"
#include "terms.h"

namespace opgraft {

// A `Block` of declarations/linear/packing.py. `Where` counts bits, and `Vectors` lists the offset,
// the shift, the row and the column of each.
template <class Lane, class Where, class Bits, class Vectors, class Sizes>
struct Block {
  static constexpr int kVectors = Vectors::kSize / 4;
  static constexpr int64_t kRows = Sizes::kAt[0], kCols = Sizes::kAt[1], kRun = Sizes::kAt[2];
  static constexpr int64_t kRowStep = Sizes::kAt[3], kBytesAhead = Sizes::kAt[4];
  // How many rows of the weight are in blocks.
  static constexpr int64_t kCovered = Sizes::kAt[5];
  static constexpr int64_t offset(int vector) { return Vectors::kAt[4 * vector]; }
  static constexpr int row(int vector) { return Vectors::kAt[4 * vector + 2]; }
  static constexpr int col(int vector) { return Vectors::kAt[4 * vector + 3]; }

  static OPGRAFT_INLINE const uint8_t* at(const void* data, int64_t row, int64_t col) {
    return static_cast<const uint8_t*>(data) + Where::of(row, col) / 8;
  }

  template <class Values>
  static OPGRAFT_INLINE Floats decode(const uint8_t* block, int vector, const Values& values) {
    if constexpr (std::is_same_v<Lane, e4m3>) return widen_e4m3(halves_of(block + offset(vector)));
    const int shift = Vectors::kAt[4 * vector + 1];
    const Words words = words_of<Lane>(block + offset(vector)) >> shift;
    if constexpr (kPresent<Values>) return values(words);
    else if constexpr (Bits::kIsWhole) return value_of<Lane>(words);
    else return value_of<int32>(Bits::template is_last<Lane>(shift) ? words : Bits::of(words));
  }
};

template <class Formula, class Blocks, class Values, class Zero, class Scale, class Offset>
struct Quantised {
  using Block = Blocks;
  static constexpr bool kHasZero = kPresent<Zero>, kHasOffset = kPresent<Offset>;
  Formula formula;
  const void* data;
  Values values;
  Zero zero;
  Scale scale;
  Offset offset;
  // So that it is passed in memory. GCC 12 crashes on sorting nested closures into registers.
  ~Quantised() {}
};

template <class Blocks, class Formula, class Codes, class Values, class Zero, class Scale,
          class Offset>
OPGRAFT_INLINE auto quantised(Formula formula, Codes codes, Values values, Zero zero, Scale scale,
                              Offset offset) {
  using Weight = Quantised<Formula, Blocks, Values, Zero, Scale, Offset>;
  return Weight{formula, codes.data, values, zero, scale, offset};
}

// Sums of products with codes may be scaled afterwards. With a huge activation they could overflow
// first, or an infinite one meet an offset of the other sign, so that takes the formula throughout.
struct Bounded : Staged<WidenedStep> {
  using Staged::Staged;
  int64_t cols_in_blocks = 0;

  template <class X>
  Status fill(ParallelFor parallel_for, const X& x) {
    if (const Status status = Staged::fill(parallel_for, x)) return status;
    Floats most = {};  // A NaN is never larger.
    for (int64_t token = 0; token < x.rows; ++token)
      for (int64_t v = 0; v < ceil_div(x.cols, kLanes); ++v)
        most = larger(absolute(row(token)[v]), most);
    cols_in_blocks = largest(most)[0] < 0x1p100f ? x.cols : 0;
    return kOk;
  }
};

// The activation, with the input channels of each block in the `Order` that its codes come in.
template <class Order>
struct Reordered : Bounded {
  using Bounded::Bounded;
  static constexpr int kCols = Order::kSize;
  int64_t reordered() const { return kCols ? cols_in_blocks / kCols * kCols : 0; }

  template <class X>
  Status fill(ParallelFor parallel_for, const X& x) {
    const Status status = Bounded::fill(parallel_for, x);
    if constexpr (kCols > 0)
      for (int64_t token = 0; token < x.rows && !status; ++token)
        for (int64_t k = 0; k < reordered(); k += kCols) {
          float given[kCols], wanted[kCols];
          std::memcpy(given, row(token) + k / kLanes, sizeof given);
          _Pragma("GCC unroll 128") for (int i = 0; i < kCols; ++i)
            wanted[i] = given[Order::kAt[i]];
          std::memcpy(row(token) + k / kLanes, wanted, sizeof wanted);
        }
    return status;
  }
};

// For codes that run along the input channels: a dot product for each output.
template <class Config, class Order>
struct DotCodes : DotRows<Config, WidenedStep> {
  using Activation = Reordered<Order>;
  using DotRows<Config, WidenedStep>::DotRows;
  static constexpr int kTokens = Config::register_tokens, kChannels = Config::register_channels;
  // Eight independent sums hide the latency of a product. A smaller block splits each of its own.
  static constexpr int kParts = ceil_div(kLanes == 16 ? 8 : 4, kTokens * kChannels);
  using Totals = Floats[kParts][kTokens][kChannels];

  template <class Weight>
  OPGRAFT_APART void fill(const Activation& staged, const Weight weight, const Tile tile) {
    for (int64_t c = 0; c < tile.channels; c += kChannels)
      for (int64_t t = 0; t < tile.tokens; t += kTokens) {
        // Those past the end repeat the last one, and are never stored.
        int64_t rows[kChannels];
        const Floats* x[kTokens];
        OPGRAFT_UNROLL for (int i = 0; i < kChannels; ++i)
          rows[i] = tile.channel + min(c + i, tile.channels - 1);
        OPGRAFT_UNROLL for (int i = 0; i < kTokens; ++i)
          x[i] = staged.row(tile.token + min(t + i, tile.tokens - 1));
        Totals acc = {};
        if constexpr (kPresent<typename Weight::Block>)
          add_blocks(acc, weight, rows, x, staged.reordered());
        for_each_vector(staged.reordered(), staged.cols(), [&](int64_t k, int64_t count) {
          OPGRAFT_UNROLL for (int i = 0; i < kChannels; ++i) {
            const Floats w = first_lanes(weight.formula(rows[i], k, count), count, 0);
            OPGRAFT_UNROLL for (int j = 0; j < kTokens; ++j) acc[0][j][i] += w * x[j][k / kLanes];
          }
        });
        OPGRAFT_UNROLL for (int j = 0; j < kTokens; ++j)
          OPGRAFT_UNROLL for (int i = 0; i < kChannels; ++i) {
            Floats lanes = acc[0][j][i];
            OPGRAFT_UNROLL for (int part = 1; part < kParts; ++part) lanes += acc[part][j][i];
            if (t + j < tile.tokens) this->sums[(t + j) * this->pitch + c + i] = sum_lanes(&lanes);
          }
      }
  }

  // The terms of a vector of runs are computed at once. A table is then scaled, not each code.
  template <class Weight>
  static OPGRAFT_INLINE void add_blocks(Totals& acc, const Weight& weight,
                                        const int64_t (&rows)[kChannels],
                                        const Floats* const (&x)[kTokens], int64_t end) {
    using Block = typename Weight::Block;
    constexpr int kBlocks = Block::kRun / Block::kCols, kVectors = Block::kRun / kLanes;
    constexpr int kRunsAtOnce = ceil_div(kParts, kVectors);
    constexpr bool kScalesTable = kPresent<decltype(weight.values)> && kLanes == 16;
    // One token leaves registers for the sums of each run, which then take the scale.
    constexpr bool kScalesSums =
        kLanes < 16 && kTokens == 1 && kVectors >= 2 * kParts && !Weight::kHasOffset;
    const int64_t ahead = Config::prefetch_bytes + (kChannels - 1) * Block::kBytesAhead;
    for_each_vector(0, end / Block::kRun, [&](int64_t first, int64_t runs) OPGRAFT_LAMBDA {
      alignas(Floats) float zero[kChannels][kLanes], scale[kChannels][kLanes],
          offset[kChannels][kLanes];
      OPGRAFT_UNROLL for (int c = 0; c < kChannels; ++c) {
        auto store = [&](const auto& term, float* values) OPGRAFT_LAMBDA {
          const Floats vector = term(rows[c], first * Block::kRun, runs);
          std::memcpy(values, &vector, sizeof vector);
        };
        store(weight.scale, scale[c]);
        if constexpr (Weight::kHasZero) store(weight.zero, zero[c]);
        if constexpr (Weight::kHasOffset) store(weight.offset, offset[c]);
      }
      // Or the compiler takes each lane out of its register, at the cost of shuffles.
      asm("" : "+m"(zero), "+m"(scale), "+m"(offset));
      auto add_run = [&](int64_t run, int turn) OPGRAFT_LAMBDA {
        const int64_t k = (first + run) * Block::kRun;
        auto scaled = [&](Floats values, int c) OPGRAFT_LAMBDA {
          if constexpr (Weight::kHasZero) values -= zero[c][run];
          if constexpr (!kScalesSums) values *= scale[c][run];
          if constexpr (Weight::kHasOffset) values += offset[c][run];
          return values;
        };
        decltype(weight.values) values[kChannels];
        OPGRAFT_UNROLL for (int c = 0; c < kChannels; ++c) {
          values[c] = weight.values;
          if constexpr (kScalesTable) {
            const Floats entries = scaled((Floats)words_of<fp32>(values[c].values), c);
            std::memcpy(values[c].values, &entries, sizeof entries);
          }
        }
        Totals of_run = {};
        Totals& sums = kScalesSums ? of_run : acc;
        // The rows take turns, or the compiler would spill a run of the activation for the next.
        OPGRAFT_UNROLL for (int at = 0; at < kVectors; ++at) {
          const int b = at / Block::kVectors, v = at % Block::kVectors;
          OPGRAFT_UNROLL for (int c = 0; c < kChannels; ++c) {
            const uint8_t* block =
                Block::at(weight.data, rows[c], k) +
                (Block::at(weight.data, 0, b * Block::kCols) - Block::at(weight.data, 0, 0));
            if (v == 0 && (turn * kBlocks + b) * kLanes % Config::cache_line_bytes == 0) {
              prefetch(block, ahead);
              if constexpr (Config::l2_prefetch_bytes > 0)
                prefetch<kSecondLevel>(block, ahead + Config::l2_prefetch_bytes);
            }
            const Floats decoded = Block::decode(block, v, values[c]);
            const Floats w = kScalesTable ? decoded : scaled(decoded, c);
            OPGRAFT_UNROLL for (int t = 0; t < kTokens; ++t)
              sums[(turn * kVectors + at) % kParts][t][c] += w * x[t][uint64_t(k) / kLanes + at];
          }
        }
        if constexpr (kScalesSums)
          OPGRAFT_UNROLL for (int part = 0; part < kParts; ++part)
            OPGRAFT_UNROLL for (int c = 0; c < kChannels; ++c)
              acc[part][0][c] += of_run[part][0][c] * scale[c][run];
      };
      int64_t run = 0;
      _Pragma("GCC unroll 1") for (; run + kRunsAtOnce <= runs; run += kRunsAtOnce)
        OPGRAFT_UNROLL for (int turn = 0; turn < kRunsAtOnce; ++turn) add_run(run + turn, turn);
      _Pragma("GCC unroll 1") for (; run < runs; ++run) add_run(run, 0);
    });
  }
};

// For codes that run along the output channels: each is scaled by its activation and added. The
// sums of a run of input channels are scaled once.
template <class Config>
struct AddCodes {
  using Activation = Bounded;
  static constexpr int kChannelStep = Config::panel_channels, kTokens = Config::register_tokens;
  // `sums` are in the order of the channels, and `in_blocks` in that of each block's vectors.
  float *sums, *in_blocks;
  int64_t pitch;

  static int64_t padded(const Tile& tile) {
    return ceil_div(tile.channels, kChannelStep) * kChannelStep;
  }
  static int64_t bytes(const Tile& tile) { return 2 * tile.tokens * padded(tile) * sizeof(float); }
  AddCodes(void* memory, const Tile& tile) : sums((float*)memory), pitch(padded(tile)) {
    in_blocks = sums + tile.tokens * pitch;
    std::memset(memory, 0, bytes(tile));
  }

  OPGRAFT_INLINE Floats vector(int64_t t, int64_t c, int64_t) {
    return *(Floats*)(sums + t * pitch + c);
  }

  template <class Weight>
  void fill(const Activation& x, const Weight& weight, const Tile tile) {
    using Block = typename Weight::Block;
    int64_t channels = 0, cols = 0;
    if constexpr (kPresent<Block>) {
      channels =
          max(min(tile.channels, Block::kCovered - tile.channel), 0) / Block::kRows * Block::kRows;
      cols = x.cols_in_blocks / Block::kRun * Block::kRun;
      add_blocks(x, weight, {tile.token, tile.tokens, tile.channel, channels}, cols);
    }
    add_formula(x, weight, tile, 0, channels, cols, x.cols());
    add_formula(x, weight, tile, channels, tile.channels, 0, x.cols());
  }

  template <class Weight>
  OPGRAFT_APART void add_formula(const Activation& x, const Weight& weight, const Tile& tile,
                                 int64_t first, int64_t last, int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end && first < last; ++k)
      for_each_vector(first, last, [&](int64_t c, int64_t count) OPGRAFT_LAMBDA {
        const Floats w = weight.formula(tile.channel + c, k, count);
        for (int64_t t = 0; t < tile.tokens; ++t)
          *(Floats*)(sums + t * pitch + c) += w * ((const float*)x.row(tile.token + t))[k];
      });
  }

  template <class Weight>
  OPGRAFT_APART void add_blocks(const Activation& staged, const Weight weight, const Tile tile,
                                int64_t end) {
    using Block = typename Weight::Block;
    constexpr int kWide = Block::kRows / kLanes, kStep = Block::kRowStep;
    // The first row of each vector of sums. Its lanes then take every `kStep`-th.
    constexpr auto row_of = [](int v) { return v / kStep * kStep * kLanes + v % kStep; };
    constexpr int kParts = ceil_div(kLanes == 16 ? 8 : 4, kTokens * kWide);
    constexpr int kBlocksAtOnce = min(ceil_div(kParts, Block::kCols), Block::kRun / Block::kCols);
    for (int64_t k = 0; k < end && tile.channels; k += Block::kRun)
      for (int64_t t = 0; t < tile.tokens; t += kTokens) {
        const float* x[kTokens];
        float totals[kTokens] = {};
        OPGRAFT_UNROLL for (int i = 0; i < kTokens; ++i) {
          x[i] = (const float*)staged.row(tile.token + min(t + i, tile.tokens - 1)) + k;
          if constexpr (Weight::kHasOffset) totals[i] = sum_of<Block::kRun>(x[i]);
        }
        for (int64_t c = 0; c < tile.channels; c += Block::kRows) {
          const int64_t row = tile.channel + c;
          Floats acc[kParts][kTokens][kWide] = {}, zero[kWide];
          if constexpr (Weight::kHasZero)
            OPGRAFT_UNROLL for (int v = 0; v < kWide; ++v)
              zero[v] = weight.zero(row + row_of(v), k, kLanes);
          _Pragma("GCC unroll 1")
          for (int64_t col = 0; col < Block::kRun; col += kBlocksAtOnce * Block::kCols)
            OPGRAFT_UNROLL for (int b = 0; b < kBlocksAtOnce; ++b) {
              const uint8_t* block = Block::at(weight.data, row, k + col + b * Block::kCols);
              _Pragma("GCC unroll 128") for (int v = 0; v < Block::kVectors; ++v) {
                if (v == 0 ? b == 0 : Block::offset(v) / Config::cache_line_bytes !=
                                          Block::offset(v - 1) / Config::cache_line_bytes)
                  fetch_ahead<Block>(block + Block::offset(v));
                const int at = b * Block::kCols + Block::col(v);
                const int sum = Block::row(v) / (kStep * kLanes) * kStep + Block::row(v) % kStep;
                Floats w = Block::decode(block, v, weight.values);
                if constexpr (Weight::kHasZero) w -= zero[sum];
                OPGRAFT_UNROLL for (int i = 0; i < kTokens; ++i)
                  acc[at % kParts][i][sum] += w * x[i][col + at];
              }
            }
          OPGRAFT_UNROLL for (int v = 0; v < kWide; ++v) {
            const Floats scale = weight.scale(row + row_of(v), k, kLanes);
            OPGRAFT_UNROLL for (int i = 0; i < kTokens; ++i) {
              Floats sum = acc[0][i][v];
              OPGRAFT_UNROLL for (int part = 1; part < kParts; ++part) sum += acc[part][i][v];
              sum *= scale;
              if constexpr (Weight::kHasOffset)
                sum += weight.offset(row + row_of(v), k, kLanes) * totals[i];
              if (t + i < tile.tokens)
                *(Floats*)(in_blocks + (t + i) * pitch + c + v * kLanes) += sum;
            }
          }
        }
      }
    for (int64_t t = 0; t < tile.tokens; ++t)
      for (int64_t c = 0; c < tile.channels; c += kLanes)
        for (int lane = 0; lane < kLanes; ++lane)
          sums[t * pitch + row_of(c / kLanes) + lane * kStep] += in_blocks[t * pitch + c + lane];
  }

  // A panel is one stream. Otherwise the next run of input channels is a sweep of the tile away.
  template <class Block>
  static OPGRAFT_INLINE void fetch_ahead(const uint8_t* codes) {
    if constexpr (Block::kBytesAhead == 0) prefetch(codes, Config::prefetch_bytes);
    if constexpr (Block::kBytesAhead != 0) prefetch<kSecondLevel>(codes, Block::kBytesAhead);
    else if constexpr (Config::l2_prefetch_bytes > 0)
      prefetch<kSecondLevel>(codes, Config::prefetch_bytes + Config::l2_prefetch_bytes);
  }

  template <int kCount>
  static OPGRAFT_INLINE float sum_of(const float* values) {
    Floats lanes = {};
    for_each_vector(0, kCount, [&](int64_t k, int64_t count) OPGRAFT_LAMBDA {
      lanes += Matrix<fp32, true>{{}, const_cast<float*>(values)}.load(0, k, count);
    });
    return sum_lanes(&lanes);
  }
};

}  // namespace opgraft
