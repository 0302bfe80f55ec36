// Routed experts, on the sums of the linear kernels. A pair is a token and one of its ids.
//
// The pairs are sorted by expert, and one task takes a tile of an expert for all of its pairs.
#pragma once

#include <cmath>

#include "linear.h"

namespace opgraft {

enum class Outside { nan, zero, clamp };

template <Outside kOutside, class Ids, class Weights>
struct Routes {
  static constexpr float kRest = kOutside == Outside::nan ? NAN : 0;
  Ids ids;
  Weights weights;

  float weight(int64_t token, int64_t slot) const { return weights.load(token, slot, 1)[0]; }

  // -1 for a pair that reads no expert. That adds `kRest`.
  int64_t expert(int64_t token, int64_t slot, int64_t experts) const {
    int64_t id = *ids.at(token, slot);
    if (kOutside == Outside::nan && id < 0) id += experts;
    const int64_t held = min(max(id, 0), experts - 1);
    return held == id || (kOutside == Outside::clamp && weight(token, slot) != 0) ? held : -1;
  }
};

template <Outside kOutside, class Ids, class Weights>
Routes<kOutside, Ids, Weights> routes(Ids ids, Weights weights) {
  return {ids, weights};
}

// Each pair has a row. Those of one expert follow each other, from the start of a tile on.
class Sorted {
 public:
  struct Group {
    int64_t expert, first, count;
  };

  template <class Routing>
  Sorted(const Routing& routing, int64_t token, int64_t tokens, int64_t experts, int64_t tile)
      : top_k_(routing.ids.cols), rows_(tokens * top_k_), next_(experts), groups_(experts) {
    if (!*this) return;
    int64_t *const row = rows_.data(), *const next = next_.data();
    std::memset(next, 0, experts * sizeof *next);
    for (int64_t pair = 0; pair < tokens * top_k_; ++pair)
      if ((row[pair] = routing.expert(token + pair / top_k_, pair % top_k_, experts)) >= 0)
        ++next[row[pair]];
    for (int64_t expert = 0; expert < experts; ++expert) {
      if (!next[expert]) continue;
      groups_.data()[group_count++] = {expert, row_count, next[expert]};
      row_count += ceil_div(std::exchange(next[expert], row_count), tile) * tile;
    }
    for (int64_t pair = 0; pair < tokens * top_k_; ++pair)
      if (row[pair] >= 0) row[pair] = next[row[pair]]++;
  }

  explicit operator bool() const { return rows_ && next_ && groups_; }
  // -1 for a pair that reads no expert.
  int64_t row(int64_t token, int64_t slot) const { return rows_.data()[token * top_k_ + slot]; }
  Group group(int64_t index) const { return groups_.data()[index]; }

  int64_t group_count = 0, row_count = 0;

 private:
  int64_t top_k_;
  Buffer<int64_t> rows_, next_;
  Buffer<Group> groups_;
};

// A matrix that owns its memory.
template <class T>
struct Owned {
  Buffer<T> buffer;
  Matrix<T, true> matrix;
  Owned(int64_t rows, int64_t cols)
      : buffer(rows * cols), matrix{{rows, cols, cols, 1}, buffer.data()} {}

  // The rows that pad a tile are read, and their sums then dropped.
  void clear() const { std::memset(matrix.data, 0, matrix.rows * matrix.cols * sizeof(T)); }
};

// The sums of a tile of one expert. In a quantised stack the experts' channels count on.
template <class Sums, class Weight>
void sum_expert(Sums& sums, const typename Sums::Activation& x, const Weight& stack, int64_t expert,
                int64_t outputs, Tile tile) {
  tile.channel += expert * outputs;
  sums.fill(x, stack, tile);
}

template <class Sums, class T, bool kDense>
void sum_expert(Sums& sums, const typename Sums::Activation& x, const Strided<T, 3, kDense>& stack,
                int64_t expert, int64_t, Tile tile) {
  const Layout layout{stack.sizes[1], stack.sizes[2], stack.strides[1], stack.strides[2]};
  sums.fill(x, Matrix<T, kDense>{layout, stack.data + expert * stack.strides[0]}, tile);
}

template <int kOdd, int... kLane>
OPGRAFT_INLINE Floats every_other(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(2 * kLane + kOdd)...>(a, b);
}

// One tile of a layer, or of the product of two. `factors` may scale the sums of each row.
template <class Sums, bool kInterleaved, class Layer, class Up, class Out>
OPGRAFT_APART void run_tile(const typename Sums::Activation& x, const Layer& layer, const Up& up,
                            const float* factors, int64_t expert, Tile tile, const Out& out) {
  constexpr bool kTwoStacks = kPresent<Up> && !kInterleaved;
  Sums sums(OPGRAFT_ON_STACK(Sums::bytes(tile)), tile);
  Sums ups = kTwoStacks ? Sums(OPGRAFT_ON_STACK(Sums::bytes(tile)), tile) : sums;
  sum_expert(sums, x, layer.weight, expert, out.cols, tile);
  if constexpr (kTwoStacks) sum_expert(ups, x, up.weight, expert, out.cols, tile);
  if constexpr (kInterleaved) tile.channel /= 2, tile.channels /= 2;
  tile.for_each(0, [&](int64_t t, int64_t c, int64_t row, int64_t col,
                       int64_t count) OPGRAFT_LAMBDA {
    Floats first, second = {};
    if constexpr (kInterleaved) {
      const Floats low = sums.vector(t, 2 * c, min(2 * count, kLanes));
      const Floats high =
          2 * count > kLanes ? sums.vector(t, 2 * c + kLanes, 2 * count - kLanes) : Floats{};
      first = every_other<0>(low, high, EachLane{}), second = every_other<1>(low, high, EachLane{});
    } else {
      first = sums.vector(t, c, count);
      if constexpr (kTwoStacks) second = ups.vector(t, c, count);
    }
    const float factor = factors ? factors[row] : 1;
    first = layer.finish(first * factor, expert, col, count);
    if constexpr (kPresent<Up>) first *= up.finish(second * factor, expert, col, count);
    out.store(row, col, count, first);
  });
}

template <class Sums, bool kInterleaved, class Config, class X, class Layer, class Up, class Out>
Status run_stacks(const Config& config, int64_t channels, int64_t grain, const Sorted& sorted,
                  const X& x, const Layer& layer, const Up& up, const float* factors,
                  const Out& out) {
  typename Sums::Activation staged(x);
  if (const Status status = staged.fill(config.parallel_for, x)) return status;
  const int64_t outputs = out.cols << kInterleaved, across = ceil_div(outputs, channels);
  auto run_range = [&](int64_t begin, int64_t end) {
    for (; begin < end; ++begin) {
      const auto [expert, first, count] = sorted.group(begin / across);
      const int64_t channel = begin % across * channels, width = min(channels, outputs - channel);
      for (int64_t t = 0; t < count; t += Config::tile_tokens) {
        const Tile tile{first + t, min(Config::tile_tokens, count - t), channel, width};
        run_tile<Sums, kInterleaved>(staged, layer, up, factors, expert, tile, out);
      }
    }
  };
  return for_each_range(config.parallel_for, sorted.group_count * across, grain, run_range);
}

template <class X, class Norm>
struct Normed {
  using Element = typename Norm::Element;
};
template <class X>
struct Normed<X, Absent> {
  using Element = typename X::Element;
};

// Copies a token, after its norm, into the row of each of its pairs.
template <class Config, class X, class Norm, class Rows>
void spread(const X& token, const Norm& norm, const Sorted& sorted, int64_t slab, int64_t index,
            int64_t top_k, const Rows& rows) {
  const typename Rows::Element* first = nullptr;
  for (int64_t slot = 0; slot < top_k; ++slot) {
    if (sorted.row(index, slot) < 0) continue;
    const Rows row{{1, rows.cols, 0, 1}, rows.at(sorted.row(index, slot), 0)};
    if (first) std::memcpy(row.data, first, row.cols * sizeof *first);
    else if constexpr (kPresent<Norm>)
      norm.template run<Config::accumulators>(token, Absent{}, row, Absent{}, 0, slab + index);
    else
      for (int64_t col = 0; col < row.cols; ++col) row.data[col] = *token.at(0, col);
    first = row.data;
  }
}

// `total` is a layer with no weight, which finishes the weighted sum. `inner` gives only a type.
template <class First, class Down, class Config, class Inner, class X, class Norm, class Routing,
          class Gate, class Up, class Last, class Total, class Out>
Status run_experts(const Config& config, Inner, X x, Norm norm, Routing routing, Gate gate, Up up,
                   Last down, Total total, Out out) {
  const int64_t top_k = routing.ids.cols;
  for (int64_t slab = 0; slab < x.rows; slab += kSlabTokens<First>) {
    const int64_t tokens = min(kSlabTokens<First>, x.rows - slab);
    const Sorted sorted(routing, slab, tokens, Config::experts, Config::tile_tokens);
    const Owned<typename Normed<X, Norm>::Element> rows(sorted.row_count, x.cols);
    const Owned<Inner> inner(sorted.row_count, Config::inner);
    const Owned<fp32> results(sorted.row_count, out.cols), factors(sorted.row_count, 1);
    if (!sorted || !rows.buffer || !inner.buffer || !results.buffer || !factors.buffer)
      return kOutOfMemory;
    if (Config::tile_tokens > 1) rows.clear(), inner.clear();
    Status status = for_each_row(config.parallel_for, tokens, [&](int64_t t) {
      const X token{{1, x.cols, 0, x.col_stride}, x.at(slab + t, 0)};
      spread<Config>(token, norm, sorted, slab, t, top_k, rows.matrix);
      for (int64_t slot = 0; slot < top_k; ++slot)
        if (const int64_t row = sorted.row(t, slot); row >= 0)
          factors.matrix.data[row] = routing.weight(slab + t, slot);
    });
    if (!status && sorted.group_count)
      status = run_stacks<First, Config::interleaved>(
          config, config.tile_channels, config.tiles_per_task, sorted, rows.matrix, gate, up,
          Config::weighs_input ? factors.matrix.data : nullptr, inner.matrix);
    if (!status && sorted.group_count)
      status = run_stacks<Down, false>(config, config.down_channels, config.down_tiles_per_task,
                                       sorted, inner.matrix, down, Absent{}, nullptr,
                                       results.matrix);
    if (status) return status;
    status = for_each_row(config.parallel_for, tokens, [&](int64_t t) {
      for_each_vector(0, out.cols, [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
        Floats sum = {};
        for (int64_t slot = 0; slot < top_k; ++slot) {
          const int64_t row = sorted.row(t, slot);
          const float factor = row < 0 || Config::weighs_input ? 1 : factors.matrix.data[row];
          sum += row < 0 ? splat(Routing::kRest) : results.matrix.load(row, col, count) * factor;
        }
        out.store(slab + t, col, count, total.finish(sum, slab + t, col, count));
      });
    });
    if (status) return status;
  }
  return kOk;
}

template <class Config, class... Arguments>
Status experts_dot_rows(const Config& config, Arguments... arguments) {
  return run_experts<DotRowsOf<Config>, DotRowsOf<Config>>(config, arguments...);
}

template <class Config, class... Arguments>
Status experts_add_rows(const Config& config, Arguments... arguments) {
  return run_experts<AddRows<Config>, AddRows<Config>>(config, arguments...);
}

}  // namespace opgraft
