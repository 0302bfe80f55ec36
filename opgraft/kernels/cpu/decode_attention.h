// Writes any new keys and values into their caches, and then attends over what the mask leaves.
//
// A task takes a tile of the queries that share one head of the caches, over a slice of its tokens.
// The schedule and the mask fix the slices, so results do not depend on the number of threads.
#pragma once

#include "softmax.h"

namespace opgraft {

// Where in the cache each new token goes. A negative position may count from the end.
template <class Config, class Position>
struct Places {
  Position position;
  int64_t length;

  int64_t given(Index at) const {
    return position.data[at.batch * position.strides[0] + at.token * position.strides[3]];
  }
  int64_t offset(Index at) const { return Config::consecutive ? at.token : 0; }

  bool is_inside(Index at) const {
    const int64_t least = Config::wraps ? -length : 0;
    return given(at) >= least - offset(at) && given(at) < length - offset(at);
  }

  int64_t of(Index at) const {
    const int64_t place = given(at) + offset(at);
    return place < 0 ? place + length : place;
  }
};

// The queries that share a head of the caches, numbered head by head.
struct Group {
  int64_t batch, head, sharing, tokens;

  Index query(int64_t number) const {
    return {batch, head * sharing + number / tokens, number % tokens};
  }
};

// From products to scores.
template <bool kCapped>
auto scores(float scale, float cap) {
  return [=](Floats products) OPGRAFT_LAMBDA {
    return kCapped ? cap * tanh(products * scale / cap) : products * scale;
  };
}

// `gathered` and `queries` are padded to whole blocks of registers.
template <class Config, class Scale, class Mask, class Keys, class Values>
void gather(const Group group, int64_t first_query, int64_t end_query, const Extent slice,
            const Query<Config>* queries, Scale scale, const Mask& mask, const Keys keys,
            const Values values, Gathered<Config>* gathered) {
  constexpr int kQueries = Config::register_tokens;
  for (int64_t row = slice.first; row < min(slice.first + kLanes, slice.end); ++row)
    prefetch_row<Config, Config::width>(keys, row);
  for (int64_t query = first_query; query < end_query; query += kQueries)
    for (int q = 0; q < kQueries; ++q) gathered[query + q].clear();
  Block<Config> block;
  for (int64_t start = slice.first; start < slice.end; start += Config::block_k) {
    block.cached = {start, min(start + Config::block_k, slice.end)};
    for (int64_t query = first_query; query < end_query; query += kQueries) {
      block.multiply(queries + query, keys, values);
      for (int q = 0; q < kQueries; ++q) {
        const Index at = group.query(min(query + q, end_query - 1));
        const auto bias = mask.bias(at, keys.rows);
        block.weigh(q, gathered[query + q], [&](Floats products, int64_t first) OPGRAFT_LAMBDA {
          return biased(scale(products), bias.load(first));
        });
      }
      block.add_values(gathered + query, keys, values, slice.end - 1);
    }
  }
}

template <class Config, class X, class Key, class Value, class Position, class Mask, class Sinks,
          class Keys, class Values, class Out, class Scale>
Status attend(const Config& config, X x, Key key, Value value, Position position, Mask mask,
              Sinks sinks, Keys keys, Values values, Out out, Scale scale) {
  const ParallelFor parallel_for = config.parallel_for;
  using Element = std::remove_pointer_t<decltype(keys.data)>;
  constexpr int64_t kWidth = Config::width, kQueries = Config::register_tokens;
  static_assert(Config::tile_tokens % kQueries == 0);
  const int64_t heads = keys.sizes[1], groups = keys.sizes[0] * heads, length = keys.sizes[2];
  const int64_t sharing = out.sizes[1] / heads, tokens = out.sizes[2];
  const int64_t queries = sharing * tokens, padded = ceil_div(queries, kQueries) * kQueries;
  auto group_of = [&](int64_t number) {
    return Group{number / heads, number % heads, sharing, tokens};
  };

  const Places<Config, Position> places{position, length};
  if constexpr (kPresent<Position>)
    for (int64_t row = 0; row < keys.sizes[0] * tokens; ++row)
      if (!places.is_inside({row / tokens, 0, row % tokens})) return kOutsideCache;

  struct Spare {
    float for_key[2 * kWidth], for_value[Config::value_width], for_query[2 * kWidth];
    Element query[kWidth];
  };
  const Buffer<Spare> spares(groups);
  const Buffer<Query<Config>> prepared(groups * padded);
  const Buffer<Extent> extents(groups);
  if (!spares || !prepared || !extents) return kOutOfMemory;
  Status status = for_each_row(parallel_for, groups, [&](int64_t number) {
    const Group group = group_of(number);
    Spare& spare = spares.data()[number];
    if constexpr (kPresent<Position>)
      for (int64_t token = 0; token < tokens; ++token) {
        const Index at = {group.batch, group.head, token}, to = {at.batch, at.head, places.of(at)};
        key.template prepare<Config>(at, spare.for_key, rows_at(keys, to));
        value.template prepare<Config, Config::value_width>(at, spare.for_value,
                                                            rows_at(values, to));
      }
    const auto rounded = dense_row<Element>(spare.query, kWidth);
    for (int64_t query = 0; query < padded; ++query) {
      if (query < queries) x.template prepare<Config>(group.query(query), spare.for_query, rounded);
      Floats* channels = prepared.data()[number * padded + query].channels;
      for_each_vector(0, kWidth, [&](int64_t c, int64_t count) OPGRAFT_LAMBDA {
        *channels++ = rounded.load(0, c, count);
      });
    }
    if (group.head == 0 || !mask.is_same_for_all_heads())
      extents.data()[number] = mask.visible(group.batch, group.head * sharing, sharing, length);
  });
  if (status) return status;

  const int64_t tiles = ceil_div(queries, Config::tile_tokens);
  int64_t rows = 0;
  for (int64_t number = 0; number < groups; ++number) {
    Extent* extent = extents.data() + number;
    if (mask.is_same_for_all_heads()) *extent = extent[-(number % heads)];
    rows += tiles * extent->size();
  }
  const int64_t worthwhile_threads = max(rows / config.rows_per_task, 1);
  const int64_t slices = min(worthwhile_threads, config.split_k), tasks = groups * tiles * slices;
  const Buffer<Gathered<Config>> gathered(groups * slices * padded);
  if (!gathered) return kOutOfMemory;

  auto finish = [&](int64_t number, int64_t first_query, int64_t end_query) {
    for (int64_t query = first_query; query < end_query; ++query) {
      Gathered<Config>* all = gathered.data() + number * slices * padded + query;
      for (int64_t slice = 1; slice < slices; ++slice) all->add(all[slice * padded]);
      const Index at = group_of(number).query(query);
      if constexpr (kPresent<Sinks>) all->add_sink(sinks.load(0, at.head, 1)[0]);
      all->store(rows_at(out, at));
    }
  };
  auto run_tasks = [&](int64_t task, int64_t end) {
    for (; task < end; ++task) {
      const int64_t part = task / tiles, number = part / slices;
      const int64_t first_query = task % tiles * Config::tile_tokens;
      const int64_t end_query = min(first_query + Config::tile_tokens, queries);
      const Group group = group_of(number);
      const Index head = {group.batch, group.head, 0};
      gather(group, first_query, end_query, extents.data()[number].share(part % slices, slices),
             prepared.data() + number * padded, scale, mask, rows_at(keys, head),
             rows_at(values, head), gathered.data() + part * padded);
      if (slices == 1) finish(number, first_query, end_query);
    }
  };
  status = for_each_range(parallel_for, tasks, ceil_div(tasks, worthwhile_threads), run_tasks);
  if (status || slices == 1) return status;
  constexpr int64_t kPartsPerTask = 32;
  auto finish_queries = [&](int64_t at, int64_t end) {
    for (; at < end; ++at) finish(at / queries, at % queries, at % queries + 1);
  };
  return for_each_range(parallel_for, groups * queries, ceil_div(kPartsPerTask, slices),
                        finish_queries);
}

}  // namespace opgraft
