// Linear layers on one activation. Each weight is read from memory once for a tile of tokens.
#pragma once

#include "epilogue.h"
#include "panels.h"
#include "rms_norm.h"
#include "sums.h"

namespace opgraft {

// The activation is converted for this many tokens at a time, which bounds the memory for it.
template <class Sums>
constexpr int64_t kSlabTokens = 256;

// Aligned for any vector. It lasts until its function returns, which must so not be inlined.
#define OPGRAFT_ON_STACK(bytes) __builtin_alloca_with_align(bytes, 512)

// A result is computed from the tiles of sums of one layer or two. `sum(weight, tile)` fills a
// tile, and `Sums::vector` reads it.
template <class Layer, class Out>
struct Plain {
  Layer layer;
  Out out;

  template <class Sums, class Sum>
  OPGRAFT_APART void run(const Tile& tile, int64_t slab, Sum sum) const {
    Sums sums(OPGRAFT_ON_STACK(Sums::bytes(tile)), tile);
    sum(layer.weight, tile, sums);
    tile.for_each(
        slab, [&](int64_t t, int64_t c, int64_t row, int64_t col, int64_t count) OPGRAFT_LAMBDA {
          out.store(row, col, count, layer.finish(sums.vector(t, c, count), row, col, count));
        });
  }
};

template <class Gate, class Up, class Out>
struct Gated {
  Gate gate;
  Up up;
  Out out;

  template <class Sums, class Sum>
  OPGRAFT_APART void run(const Tile& tile, int64_t slab, Sum sum) const {
    Sums gates(OPGRAFT_ON_STACK(Sums::bytes(tile)), tile);
    Sums ups(OPGRAFT_ON_STACK(Sums::bytes(tile)), tile);
    sum(gate.weight, tile, gates);
    sum(up.weight, tile, ups);
    tile.for_each(slab, [&](int64_t t, int64_t c, int64_t row, int64_t col,
                            int64_t count) OPGRAFT_LAMBDA {
      const Floats activated = gate.finish(gates.vector(t, c, count), row, col, count);
      out.store(row, col, count, activated * up.finish(ups.vector(t, c, count), row, col, count));
    });
  }
};

template <class Layer, class Out>
Plain<Layer, Out> plain(Layer layer, Out out) {
  return {layer, out};
}

template <class Gate, class Up, class Out>
Gated<Gate, Up, Out> gated(Gate gate, Up up, Out out) {
  return {gate, up, out};
}

// The channels of all results are numbered one after another, so a tile may span two of them.
template <class Sums, class Config, class X, class... Results>
Status run_slab(const Config& config, const X& x, int64_t slab, const Results&... results) {
  typename Sums::Activation staged(x);
  if (const Status status = staged.fill(config.parallel_for, x)) return status;
  auto sum = [&](const auto& weight, const Tile& tile, Sums& sums) {
    sums.fill(staged, weight, tile);
  };
  auto padded = [](int64_t cols) {
    return ceil_div(cols, Sums::kChannelStep) * Sums::kChannelStep;
  };
  const int64_t channels = (padded(results.out.cols) + ...);
  return for_each_tile(config, {x.rows, channels}, [&](int64_t token, int64_t first) {
    const int64_t tokens = min(Config::tile_tokens, x.rows - token);
    auto run = [&](const auto& result) {
      const int64_t begin = first > 0 ? first : 0;
      const int64_t end = min(first + config.tile_channels, result.out.cols);
      if (begin < end) result.template run<Sums>({token, tokens, begin, end - begin}, slab, sum);
      first -= padded(result.out.cols);
    };
    (run(results), ...);
  });
}

template <class Sums, class Config, class X, class Norm, class... Results>
Status run_layers(const Config& config, X x, Norm norm, const Results&... results) {
  Status status = kOk;
  for (int64_t slab = 0; !status && slab < x.rows; slab += kSlabTokens<Sums>) {
    const int64_t rows = min(kSlabTokens<Sums>, x.rows - slab);
    const X part{{rows, x.cols, x.row_stride, x.col_stride}, x.at(slab, 0)};
    if constexpr (kPresent<Norm>) {
      const Buffer<typename Norm::Element> buffer(rows * x.cols);
      if (!buffer) return kOutOfMemory;
      const Matrix<typename Norm::Element, true> normed{{rows, x.cols, x.cols, 1}, buffer.data()};
      status = for_each_row(config.parallel_for, rows, [&](int64_t row) {
        norm.template run<Config::accumulators>(part, Absent{}, normed, Absent{}, row, slab);
      });
      if (!status) status = run_slab<Sums>(config, normed, slab, results...);
    } else {
      status = run_slab<Sums>(config, part, slab, results...);
    }
  }
  return status;
}

// With no dot instruction, splitting pairs still takes half the steps of widening. But it doubles
// the registers for each token.
template <class Config>
constexpr bool kPairs = Config::all_bf16 && (Config::bf16_dot || Config::register_tokens == 1);
template <class Config>
using DotRowsOf = DotRows<Config, std::conditional_t<kPairs<Config>, PairedStep, WidenedStep>>;

template <class Config, class... Arguments>
Status dot_rows(const Config& config, Arguments... arguments) {
  return run_layers<DotRowsOf<Config>>(config, arguments...);
}

template <class Config, class... Arguments>
Status add_rows(const Config& config, Arguments... arguments) {
  return run_layers<AddRows<Config>>(config, arguments...);
}

template <class Config, class... Arguments>
Status add_panels(const Config& config, Arguments... arguments) {
  return run_layers<AddPanels<Config>>(config, arguments...);
}

template <class Config, class... Arguments>
Status block_panels(const Config& config, Arguments... arguments) {
  return run_layers<BlockPanels<Config>>(config, arguments...);
}

}  // namespace opgraft
