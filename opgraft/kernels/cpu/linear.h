// Linear layers on one activation. Each weight is read from memory once for a tile of tokens.
#pragma once

#include "epilogue.h"
#include "panels.h"
#include "rms_norm.h"
#include "sums.h"

namespace opgraft {

// The activation is converted for this many tokens at a time, which bounds the memory for it.
constexpr int64_t kSlabTokens = 256;

// A result is computed from the tiles of sums of one layer or two. `sum(weight, tile)` fills a
// tile, and `Sums::vector` reads it.
template <class Layer, class Out>
struct Plain {
  Layer layer;
  Out out;

  template <class Sums, class Sum>
  void run(const Tile& tile, int64_t slab, Sum sum) const {
    Sums sums;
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
  void run(const Tile& tile, int64_t slab, Sum sum) const {
    Sums gates, ups;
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
template <class Config, class Sums, class X, class... Results>
Status run_slab(ParallelFor parallel_for, const X& x, int64_t slab, const Results&... results) {
  typename Sums::Activation staged(x);
  if (const Status status = staged.fill(parallel_for, x)) return status;
  auto sum = [&](const auto& weight, const Tile& tile, Sums& sums) {
    sums.fill(staged, weight, tile);
  };
  auto padded = [](int64_t cols) {
    return ceil_div(cols, Sums::kChannelStep) * Sums::kChannelStep;
  };
  const int64_t channels = (padded(results.out.cols) + ...);
  return for_each_tile<Config>(parallel_for, {x.rows, channels}, [&](int64_t token, int64_t first) {
    const int64_t tokens = min(Config::tile_tokens, x.rows - token);
    auto run = [&](const auto& result) {
      const int64_t begin = first > 0 ? first : 0;
      const int64_t end = min(first + Config::tile_channels, result.out.cols);
      if (begin < end) result.template run<Sums>({token, tokens, begin, end - begin}, slab, sum);
      first -= padded(result.out.cols);
    };
    (run(results), ...);
  });
}

template <class Config, class Sums, class X, class Norm, class... Results>
Status run_layers(ParallelFor parallel_for, X x, Norm norm, const Results&... results) {
  Status status = kOk;
  for (int64_t slab = 0; !status && slab < x.rows; slab += kSlabTokens) {
    const int64_t rows = min(kSlabTokens, x.rows - slab);
    const X part{{rows, x.cols, x.row_stride, x.col_stride}, x.at(slab, 0)};
    if constexpr (kPresent<Norm>) {
      const Buffer<typename Norm::Element> buffer(rows * x.cols);
      if (!buffer) return kOutOfMemory;
      const Matrix<typename Norm::Element, true> normed{{rows, x.cols, x.cols, 1}, buffer.data()};
      status = for_each_row(parallel_for, rows, [&](int64_t row) {
        norm.template run<Config::accumulators>(part, Absent{}, normed, Absent{}, row);
      });
      if (!status) status = run_slab<Config, Sums>(parallel_for, normed, slab, results...);
    } else {
      status = run_slab<Config, Sums>(parallel_for, part, slab, results...);
    }
  }
  return status;
}

template <class Config, class... Arguments>
Status dot_rows(ParallelFor parallel_for, Arguments... arguments) {
  // With no dot instruction, splitting pairs still takes half the steps of widening. But it doubles
  // the registers for each token.
  constexpr bool kPairs = Config::all_bf16 && (Config::bf16_dot || Config::register_tokens == 1);
  using Step = std::conditional_t<kPairs, PairedStep, WidenedStep>;
  return run_layers<Config, DotRows<Config, Step>>(parallel_for, arguments...);
}

template <class Config, class... Arguments>
Status add_rows(ParallelFor parallel_for, Arguments... arguments) {
  return run_layers<Config, AddRows<Config>>(parallel_for, arguments...);
}

template <class Config, class... Arguments>
Status add_panels(ParallelFor parallel_for, Arguments... arguments) {
  return run_layers<Config, AddPanels<Config>>(parallel_for, arguments...);
}

template <class Config, class... Arguments>
Status block_panels(ParallelFor parallel_for, Arguments... arguments) {
  return run_layers<Config, BlockPanels<Config>>(parallel_for, arguments...);
}

}  // namespace opgraft
