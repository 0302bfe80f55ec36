// Linear layers that round their activation to 8 bits, and multiply it with the codes as integers.
//
// With `Config::one_scale` it is rounded as by ONNX's DynamicQuantizeLinear, and the sums are
// exact. Otherwise each run of channels of each token has a scale of its own.
#pragma once

#include "code_rows.h"
#include "linear.h"

namespace opgraft {

// Each lane adds the products of four unsigned bytes, none above `kLargest`, with four signed ones.
template <uint32_t kLargest>
OPGRAFT_INLINE Words add_byte_products(Words sum, Words codes, Words x) {
#if OPGRAFT_LANES == 16 && defined(__AVX512VNNI__)
  // GCC would copy the sums around the intrinsic.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
  return sum;
#elif defined(OPGRAFT_X86)
  using Raw = decltype(OPGRAFT_X86(set1_epi16)(1));
  auto pairs = [](auto a, auto b) { return (Words)OPGRAFT_X86(madd_epi16)((Raw)a, (Raw)b); };
  if constexpr (kLargest < 128)  // A larger pair would saturate.
    return sum + pairs(OPGRAFT_X86(maddubs_epi16)((Raw)codes, (Raw)x), OPGRAFT_X86(set1_epi16)(1));
  const Raw even = OPGRAFT_X86(srai_epi16)(OPGRAFT_X86(slli_epi16)((Raw)x, 8), 8);
  return sum + pairs(codes & 0x00ff00ff, even) +
         pairs(codes >> 8 & 0x00ff00ff, OPGRAFT_X86(srai_epi16)((Raw)x, 8));
#else
  OPGRAFT_UNROLL for (int shift = 0; shift < 32; shift += 8)
    sum += (codes >> shift & 255) * (Words)((Ints)(x << (24 - shift)) >> 24);
  return sum;
#endif
}

OPGRAFT_INLINE uint32_t sum_words(Words words) {
  uint32_t sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += words[lane];
  return sum;
}

// To the nearest, with ties to even. It must be small.
OPGRAFT_INLINE Ints rounded_to_ints(Floats values) {
  constexpr float kNoFraction = 0x1.8p23f;
  return (Ints)(values + kNoFraction) - (Ints)splat(kNoFraction);
}

// The activation as signed bytes, in the order in which masks take the codes out of their words.
template <class Config>
class Rounded {
 public:
  static constexpr int64_t kCols = Config::in_features, kRun = Config::run;
  static constexpr int64_t kRuns = ceil_div(kCols, kRun), kPlanes = 8 / Config::bits;
  struct Run {
    float scale, scaled_total;
    int32_t total;
  };
  struct Row {
    int32_t words[kRuns * kRun / 4];
    Run runs[Config::one_scale ? 1 : kRuns];
  };
  // Of `one_scale`: the code that stands for 0.
  int32_t centre = 0;

  explicit Rounded(const Layout& x) : rows_(x.rows + Config::register_tokens) {}

  template <class X>
  Status fill(ParallelFor parallel_for, const X& x) {
    if (!rows_) return kOutOfMemory;
    // A short last block is read up to a power of two.
    for (int64_t token = x.rows;
         token % Config::register_tokens & (token % Config::register_tokens - 1); ++token)
      *row(token) = {};
    if constexpr (Config::one_scale) {
      const float scale = measure(x);
      return for_each_row(parallel_for, x.rows,
                          [&](int64_t token) { as_a_whole(x, token, scale); });
    } else {
      return for_each_row(parallel_for, x.rows, [&](int64_t token) { by_runs(x, token); });
    }
  }

  Row* row(int64_t token) const { return rows_.data() + token; }

 private:
  template <class X>
  float measure(const X x) {
    Floats most = {}, negated = {}, poison = {};
    for (int64_t token = 0; token < x.rows; ++token)
      for_each_vector(0, kCols, [&](int64_t k, int64_t count) OPGRAFT_LAMBDA {
        const Floats values = x.load(token, k, count);
        most = larger(values, most), negated = larger(-values, negated);
        poison = (Floats)((Words)poison | (Words)(values - values));
      });
    const float least = -largest(negated)[0], range = largest(most)[0] - least;
    const float scale = (range == 0 ? 1 : range / 255) + sum_lanes(&poison);
    centre = rounded_to_ints(clamp(splat(-least / scale), 0, 255))[0] % 256 - 128;
    return scale;
  }

  template <class X>
  void as_a_whole(const X x, int64_t token, float scale) const {
    Row& out = *row(token);
    Words total = {};
    const float lowest = -128 - centre, highest = 127 - centre;
    std::memset(out.words + (kRuns - 1) * kRun / 4, 0, kRun);
    for_each_vector(0, kCols, [&](int64_t k, int64_t count) OPGRAFT_LAMBDA {
      const Words steps =
          (Words)rounded_to_ints(clamp(x.load(token, k, count) / scale, lowest, highest));
      const Bytes codes = __builtin_convertvector(steps + centre, Bytes);
      std::memcpy(reinterpret_cast<char*>(out.words) + k, &codes, count);
      total += steps;
    });
    out.runs[0] = {scale, 0, int32_t(sum_words(total))};
  }

  template <class X>
  void by_runs(const X x, int64_t token) const {
    constexpr int kVectors = kRun / kLanes;
    Row& out = *row(token);
    for_each_vector<kRun>(0, kCols, [&](int64_t k, int64_t count) OPGRAFT_LAMBDA {
      Floats values[kVectors] = {}, most = {}, total = {};
      for_each_vector(0, count, [&](int64_t c, int64_t lanes) OPGRAFT_LAMBDA {
        const Floats own = values[c / kLanes] = x.load(token, k + c, lanes);
        most = larger(absolute(own), most);
      });
      const Floats scale = largest(most) * (1.0f / 127);
      const Floats inverse = scale < 0x1p-126f ? Floats{} : 1 / scale;
      uint8_t codes[kRun];
      OPGRAFT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Ints steps = rounded_to_ints(values[v] * inverse);
        const Bytes narrow = __builtin_convertvector(steps, Bytes);
        std::memcpy(codes + v * kLanes, &narrow, sizeof narrow);
        // A value that is not finite makes the scale NaN.
        total += __builtin_convertvector(steps, Floats) + (values[v] - values[v]);
      }
      for (int c = 0; c < kRun; c += 16)
        in_planes(codes + c, out.words + (k + c) / 4, std::make_integer_sequence<int, 16>{});
      const float sum = sum_lanes(&total), factor = scale[0] + (sum - sum);
      out.runs[k / kRun] = {factor, factor * sum,
                            sum == sum ? int32_t(sum) * -int32_t(Config::zero) : 0};
    });
  }

  template <int... kByte>
  static OPGRAFT_INLINE void in_planes(const void* from, void* to,
                                       std::integer_sequence<int, kByte...>) {
    typedef uint8_t Sixteen __attribute__((vector_size(16)));
    constexpr int kPerWord = 4 * kPlanes;
    Sixteen bytes;
    std::memcpy(&bytes, from, sizeof bytes);
    bytes =
        Sixteen{bytes[kByte / kPerWord * kPerWord + kByte % 4 * kPlanes + kByte % kPerWord / 4]...};
    std::memcpy(to, &bytes, sizeof bytes);
  }

  Buffer<Row> rows_;
};

// A piece of a strip is unpacked to bytes once, into the first-level cache, for all tokens.
template <class Config>
struct Int8Panels : PanelSums<Config> {
  using PanelSums<Config>::kBlock, PanelSums<Config>::PanelSums;
  using Activation = Rounded<Config>;
  using Row = typename Activation::Row;
  static constexpr int64_t kCols = Config::in_features, kRun = Config::run, kDepth = kLanes * kRun;

  struct Piece {
    Words codes[kDepth / 4][2];
    Floats scales[2][kLanes], offsets[2][kLanes];
  };

  template <class Weight>
  OPGRAFT_APART void fill(const Activation& x, const Weight weight, const Tile tile) {
    Piece piece;
    for (int64_t c = 0; c < tile.channels; c += kStrip) {
      const int64_t channel = tile.channel + c;
      Floats(*sums)[2] = this->sums[c / kStrip];
      Words code_totals[2] = {};
      for (int64_t k = 0; k < kCols; k += kDepth) {
        const int64_t runs = ceil_div(min(kDepth, kCols - k), kRun);
        stage(weight, channel, k, runs * kRun, piece, code_totals);
        for (int64_t t = 0; t < tile.tokens; t += kBlock)
          with_rows<kBlock>(tile.tokens - t, [&](auto rows) {
            add<rows, Weight>(x.row(tile.token + t), piece, k, runs, sums + t);
          });
      }
      if constexpr (Config::one_scale) finish(x, weight, tile, channel, code_totals, sums);
    }
  }

  template <class Weight>
  static OPGRAFT_INLINE void stage(const Weight& weight, int64_t channel, int64_t k, int64_t size_k,
                                   Piece& piece, Words (&code_totals)[2]) {
    constexpr int64_t kSquare = kLanes * Weight::kPerWord;
    const Ahead ahead = weight.ahead(k, size_k, channel);
    uintptr_t next = ahead.address;
    weight.fetch_scales(k, size_k, channel + kStrip);
    for (int v = 0; v < 2; ++v, channel += kLanes) {
      for (int64_t i = 0; i < size_k; i += kSquare) {
        for (const uintptr_t end = next + min(kSquare, size_k - i) * ahead.stride / 2; next < end;
             next += 64)
          prefetch<kSecondLevel>(reinterpret_cast<void*>(next), 0);
        Floats square[kLanes] = {};
        if (k + i < kCols) weight.words(channel, k + i, square);
        OPGRAFT_UNROLL for (int word = 0; word < kLanes; ++word)
          OPGRAFT_UNROLL for (int plane = 0; plane < Weight::kPlanes; ++plane) {
            const Words codes = Weight::plane((Words)square[word], plane);
            piece.codes[i / 4 + word * Weight::kPlanes + plane][v] = codes;
            if constexpr (Config::one_scale) {
              const int64_t left = kCols % kSquare ? kCols - (k + i + 4 * word) : 4;
              const uint32_t ones = left >= 4   ? 0x01010101
                                    : left <= 0 ? 0
                                                : 0x01010101 >> 8 * (4 - left);
              code_totals[v] = add_byte_products<255>(code_totals[v], codes, Words{} + ones);
            }
          }
      }
      if constexpr (!Config::one_scale) {
        weight.terms(weight.scale, channel, k, piece.scales[v]);
        if constexpr (Weight::kZero < 0) {
          weight.terms(weight.zero, channel, k, piece.offsets[v]);
          for (int run = 0; run < kLanes; ++run)
            piece.offsets[v][run] =
                -(piece.offsets[v][run] + float(Weight::kRise)) * piece.scales[v][run];
        }
      }
    }
  }

  // With `one_scale`, `sums` holds integers until `finish`.
  template <int kRows, class Weight>
  static OPGRAFT_APART void add(const Row* x, const Piece& piece, int64_t k, int64_t runs,
                                Floats (*sums)[2]) {
    Floats acc[kRows][2];
    OPGRAFT_UNROLL for (int r = 0; r < kRows; ++r)
      OPGRAFT_UNROLL for (int v = 0; v < 2; ++v) acc[r][v] = k ? sums[r][v] : Floats{};
    for (int64_t run = 0, first = k / kRun; run < runs; ++run) {
      Words whole[kRows][2];
      OPGRAFT_UNROLL for (int r = 0; r < kRows; ++r)
        OPGRAFT_UNROLL for (int v = 0; v < 2; ++v)
          if constexpr (Config::one_scale) whole[r][v] = (Words)acc[r][v];
          else whole[r][v] = Words{} + (Weight::kZero < 0 ? 0 : x[r].runs[first + run].total);
      OPGRAFT_UNROLL for (int i = 0; i < kRun / 4; ++i)
        OPGRAFT_UNROLL for (int r = 0; r < kRows; ++r) {
          const Words four = Words{} + x[r].words[(first + run) * (kRun / 4) + i];
          OPGRAFT_UNROLL for (int v = 0; v < 2; ++v)
            whole[r][v] = add_byte_products<Weight::kLargest>(
                whole[r][v], piece.codes[run * (kRun / 4) + i][v], four);
        }
      OPGRAFT_UNROLL for (int r = 0; r < kRows; ++r)
        OPGRAFT_UNROLL for (int v = 0; v < 2; ++v)
          if constexpr (Config::one_scale) {
            acc[r][v] = (Floats)whole[r][v];
          } else {
            const auto& own = x[r].runs[first + run];
            acc[r][v] += value_of<int32>(whole[r][v]) * own.scale * piece.scales[v][run];
            if constexpr (Weight::kZero < 0) acc[r][v] += own.scaled_total * piece.offsets[v][run];
          }
    }
    OPGRAFT_UNROLL for (int r = 0; r < kRows; ++r)
      OPGRAFT_UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = acc[r][v];
  }

  // Both zero points are taken out of the integers, where nothing cancels.
  template <class Weight>
  static OPGRAFT_INLINE void finish(const Activation& x, const Weight& weight, const Tile& tile,
                                    int64_t channel, const Words (&code_totals)[2],
                                    Floats (*sums)[2]) {
    for (int v = 0; v < 2 && channel < Weight::kRows; ++v, channel += kLanes) {
      const int64_t count = min(kLanes, Weight::kRows - channel);
      const Floats scales = weight.scale(channel, 0, count);
      const Words zeros =
          (Words)rounded_to_ints(weight.zero(channel, 0, count)) + uint32_t(Weight::kRise);
      for (int64_t t = 0; t < tile.tokens; ++t) {
        const auto& own = x.row(tile.token + t)->runs[0];
        const Words whole =
            (Words)sums[t][v] - code_totals[v] * uint32_t(x.centre) - zeros * uint32_t(own.total);
        sums[t][v] = value_of<int32>(whole) * (own.scale * scales);
      }
    }
  }
};

// The rounded activation as vectors, each for the same lanes of a vector of codes.
template <class Config>
class RoundedVectors {
 public:
  using Rows = Rounded<Config>;
  static constexpr int64_t kPlanes = Rows::kPlanes, kCols = 4 * kPlanes * kLanes;
  static constexpr int64_t kVectors = ceil_div(Rows::kCols, kCols);
  // A run's totals are in its first lane.
  struct Step {
    Words planes[kPlanes], totals;
    Floats scales, scaled_totals;
  };
  Rows rounded;

  explicit RoundedVectors(const Layout& x) : rounded(x), steps_(x.rows * kVectors) {}

  template <class X>
  Status fill(ParallelFor parallel_for, const X& x) {
    if (const Status status = steps_ ? rounded.fill(parallel_for, x) : kOutOfMemory) return status;
    constexpr int64_t kWordsInRun = Rows::kRun / (4 * kPlanes);
    std::memset(static_cast<void*>(steps_.data()), 0, x.rows * kVectors * sizeof(Step));
    for (int64_t token = 0; token < x.rows; ++token) {
      const auto& given = *rounded.row(token);
      for (uint64_t word = 0; word < Rows::kRuns * kWordsInRun; ++word) {
        Step& step = row(token)[word / kLanes];
        for (int plane = 0; plane < kPlanes; ++plane)
          step.planes[plane][word % kLanes] = given.words[word * kPlanes + plane];
        if constexpr (!Config::one_scale) {
          const auto& run = given.runs[word / kWordsInRun];
          step.scales[word % kLanes] = run.scale;
          if (word % kWordsInRun) continue;
          step.totals[word % kLanes] = run.total;
          step.scaled_totals[word % kLanes] = run.scaled_total;
        }
      }
      if constexpr (Config::one_scale)  // What lies past the end must stand for 0.
        std::memset(reinterpret_cast<char*>(row(token)[kVectors - 1].planes + 1) -
                        (kVectors * kCols - Rows::kCols),
                    rounded.centre, kVectors * kCols - Rows::kCols);
    }
    return kOk;
  }

  Step* row(int64_t token) const { return steps_.data() + token * kVectors; }

 private:
  Buffer<Step> steps_;
};

// For few tokens: the weight is read as one stream, with a dot product for each output.
template <class Config>
struct Int8Rows : DotRows<Config, WidenedStep> {
  using Activation = RoundedVectors<Config>;
  using DotRows<Config, WidenedStep>::DotRows;
  static constexpr int kTokens = Config::register_tokens;

  template <class Weight>
  OPGRAFT_APART void fill(const Activation& x, const Weight weight, const Tile tile) {
    for (int64_t t = 0; t < tile.tokens; t += kTokens) {
      // Those past the end repeat the last one, and are never stored.
      auto token = [&](int i) { return tile.token + min(t + i, tile.tokens - 1); };
      const typename Activation::Step* steps[kTokens];
      for (int i = 0; i < kTokens; ++i) steps[i] = x.row(token(i));
      for (int64_t c = 0; c < tile.channels; ++c) {
        const int64_t row = tile.channel + c;
        Floats acc[kTokens] = {};
        Words whole[kTokens] = {}, centres = {};
        const Words centre = Words{} + 0x01010101u * uint8_t(x.rounded.centre);
        for_each_vector<Activation::kCols>(
            0, Config::in_features, [&](int64_t k, int64_t count) OPGRAFT_LAMBDA {
              prefetch(weight.at(row, k), Config::prefetch_bytes);
              if constexpr (Config::l2_prefetch_bytes > 0)
                prefetch<kSecondLevel>(weight.at(row, k),
                                       Config::prefetch_bytes + Config::l2_prefetch_bytes);
              const Words codes = weight.load(row, k, ceil_div(count, Weight::kPlanes));
              if constexpr (Config::one_scale) {
                centres = add_byte_products<255>(centres, codes, centre);
                OPGRAFT_UNROLL for (int i = 0; i < kTokens; ++i)
                  whole[i] = add_byte_products<255>(whole[i], codes,
                                                    steps[i][k / Activation::kCols].planes[0]);
              } else {
                add(weight, row, k, ceil_div(count, Weight::kPerWord), codes, steps, acc);
              }
            });
        OPGRAFT_UNROLL for (int i = 0; i < kTokens; ++i) {
          float sum = sum_lanes(acc + i);
          if constexpr (Config::one_scale) {
            const auto& own = x.rounded.row(token(i))->runs[0];
            const uint32_t zero = int32_t(weight.zero(row, 0, 1)[0]) + Weight::kRise;
            sum = int32_t(sum_words(whole[i] - centres) - zero * own.total) *
                  (own.scale * weight.scale(row, 0, 1)[0]);
          }
          if (t + i < tile.tokens) this->sums[(t + i) * this->pitch + c] = sum;
        }
      }
    }
  }

  template <class Weight, class Steps>
  static OPGRAFT_INLINE void add(const Weight& weight, int64_t row, int64_t k, int64_t lanes,
                                 Words codes, const Steps& steps, Floats (&acc)[kTokens]) {
    Floats scales = weight.scale(row, k, lanes), zeros = {};
    if constexpr (Weight::kZero < 0) zeros = weight.zero(row, k, lanes) + float(Weight::kRise);
    OPGRAFT_UNROLL for (int i = 0; i < kTokens; ++i) {
      const auto& step = steps[i][uint64_t(k) / Activation::kCols];
      Words whole = Weight::kZero < 0 ? Words{} : step.totals;
      OPGRAFT_UNROLL for (int plane = 0; plane < Weight::kPlanes; ++plane)
        whole = add_byte_products<Weight::kLargest>(whole, Weight::plane(codes, plane),
                                                    step.planes[plane]);
      Floats sums = value_of<int32>(whole) * step.scales;
      if constexpr (Weight::kZero < 0) sums -= zeros * step.scaled_totals;
      acc[i] += sums * scales;
    }
  }
};

// One scale needs all tokens at once.
template <class Config>
constexpr int64_t kSlabTokens<Int8Panels<Config>> =
    Config::one_scale ? INT32_MAX : kSlabTokens<void>;

template <class Config>
constexpr int64_t kSlabTokens<Int8Rows<Config>> = kSlabTokens<Int8Panels<Config>>;

template <class Config, class... Arguments>
Status int8_rows(const Config& config, Arguments... arguments) {
  return run_layers<Int8Rows<Config>>(config, arguments...);
}

template <class Config, class... Arguments>
Status int8_panels(const Config& config, Arguments... arguments) {
  return run_layers<Int8Panels<Config>>(config, arguments...);
}

}  // namespace opgraft
