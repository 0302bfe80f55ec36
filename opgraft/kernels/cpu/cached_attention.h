// Brings the caches up to date, in place if each result is its operand, and attends over them.
//
// A task takes a tile of the queries that share one head of the caches, numbered token by token, so
// that a causal tile skips the keys after it. Tensors are [batch, heads, tokens, channels].
#pragma once

#include <initializer_list>

#include "softmax.h"

namespace opgraft {

enum { kConcat, kScatter, kLengths };
enum { kNotCausal, kAfterPast, kUpToLength, kFromFirst };
enum { kExact, kBroadcast, kPrefix };

template <int64_t kChannel, class Tensor>
Tensor from_channel(Tensor tensor) { return tensor.data += kChannel, tensor; }

// With each axis of size 1 repeated. Sizes are only known now.
template <class Tensor>
Tensor broadcasting(Tensor tensor) {
  for (int axis = 0; axis < 3; ++axis) tensor.strides[axis] *= tensor.sizes[axis] != 1;
  return tensor;
}

template <class Tensor>
bool covers(const Tensor& tensor, int64_t batch, int64_t heads, int64_t tokens) {
  auto fits = [&](int axis, int64_t size) {
    return tensor.sizes[axis] == 1 || tensor.sizes[axis] == size;
  };
  return fits(0, batch) && fits(1, heads) && fits(2, tokens);
}

template <class Tensor>
int64_t count_of(const Tensor& tensor) { return tensor.rows() * tensor.cols(); }

// A row of the batch: where its new tokens go, how many keys it has, and its first query's place.
struct Sequence {
  int64_t start, end, offset;
};

// A query or a key. Its rotation takes the row `position` of cos and sin.
template <class Config, class X, class Rope, class To>
OPGRAFT_INLINE void prepare(const X& x, const Rope& rope, Index at, int64_t position,
                            const To& to) {
  if constexpr (kPresent<Rope>) {
    typename Rope::Element spare[Config::width];
    const auto rotated = dense_row<typename Rope::Element>(spare, Config::width);
    rope.template run<Config>(rows_at(x, at), rotated, {at.batch, 0, position});
    copy(rotated, to, 0, Config::width);
  } else {
    copy(rows_at(x, at), to, 0, Config::width);
  }
}

template <class Config, class X, class Key, class Value, class QueryRope, class KeyRope,
          class Masks, class Sinks, class Starts, class Lengths, class Total, class Ids,
          class Cache, class Out>
struct CachedAttention {
  using Element = std::remove_pointer_t<decltype(Cache::data)>;
  static constexpr int64_t kSharing = Config::heads / Config::groups,
                           kQueries = Config::register_tokens;
  static constexpr int64_t kTile = Config::tile_tokens;
  static constexpr float kLowest = std::is_same_v<Element, fp16> ? -65504.0f : -0x1.fep127f;
  static_assert(kTile % kQueries == 0);
  Config config;
  X x;
  Key key;
  Value value;
  QueryRope query_rope;
  KeyRope key_rope;
  Masks mask;
  Sinks sinks;
  Starts starts;
  Lengths lengths;
  Total total;
  Ids ids;
  Cache past_keys, past_values, keys, values;
  Out out;
  float scale, cap;

  int64_t batch() const { return x.sizes[0]; }
  int64_t tokens() const { return x.sizes[2]; }
  int64_t added() const { return key.sizes[2]; }
  int64_t past() const { return past_keys.sizes[2]; }
  int64_t scored() const {
    if constexpr (kPresent<Total>) return *total.data;
    return keys.sizes[2];
  }
  // Such a prompt ignores its past, and is padded on the right.
  bool is_first_prompt() const { return Config::cache == kLengths && tokens() == scored(); }
  // As a layer does that shares another's cache, which already holds its tokens.
  bool only_reads() const { return Config::cache == kLengths && !added(); }

  Sequence sequence(int64_t row) const {
    Sequence own = {past(), keys.sizes[2], 0};
    if constexpr (kPresent<Starts>) own.start = starts.data[row];
    if constexpr (kPresent<Lengths>)
      own.end = int64_t(lengths.data[row]) + (Config::cache == kLengths);
    if constexpr (Config::cache == kLengths) own.start = is_first_prompt() ? 0 : own.end - tokens();
    own.offset = Config::causal == kAfterPast    ? own.start
                 : Config::causal == kUpToLength ? own.end - tokens()
                                                 : 0;
    return own;
  }

  int64_t position(int64_t row, int64_t token) const {
    if constexpr (kPresent<Ids>)
      return is_first_prompt() ? ids.data[0] + token : ids.data[row * ids.cols() + token];
    return Config::cache == kLengths ? sequence(row).start + token : token;
  }

  bool fits() const {
    bool fits = key.sizes[0] == batch() && value.sizes[0] == batch();
    fits &= past_values.sizes[2] + value.sizes[2] == past() + added();
    fits &= Config::cache == kConcat || value.sizes[2] == added();
    fits &= Config::cache != kLengths || added() == tokens() || only_reads();
    for (auto [before, after] : {std::pair(&past_keys, &keys), std::pair(&past_values, &values)})
      for (int axis : {0, 1, 3})
        fits &= !before->sizes[2] || before->sizes[axis] == after->sizes[axis];
    if constexpr (kPresent<Starts>) fits &= count_of(starts) == batch();
    if constexpr (kPresent<Lengths>) fits &= count_of(lengths) == batch();
    if constexpr (kPresent<Sinks>) fits &= count_of(sinks) == Config::heads;
    if constexpr (kPresent<Ids>)
      fits &=
          is_first_prompt() ? count_of(ids) > 0 : ids.rows() == batch() && ids.cols() >= tokens();
    if constexpr (kPresent<KeyRope> && Config::cache != kLengths)
      for (int64_t count : {tokens(), added()})
        fits &= covers(key_rope.cos, batch(), 1, count) && covers(key_rope.sin, batch(), 1, count);
    if constexpr (kPresent<Masks>) {
      const int64_t length = mask.values.cols();
      fits &= covers(mask.values, batch(), Config::heads, tokens());
      fits &= length == scored() || (Config::mask != kExact && length == 1) ||
              (Config::mask == kPrefix && length > scored());
    }
    return fits;
  }

  bool is_inside() const {
    for (int64_t row = 0; row < batch(); ++row) {
      const Sequence own = sequence(row);
      if (own.start < 0 || own.start > past() || own.start > keys.sizes[2] - added()) return false;
      if (only_reads() && own.end > past()) return false;
      if (own.end < (Config::cache == kLengths) ||
          own.end > (kPresent<Masks> ? scored() : keys.sizes[2]))
        return false;
      if constexpr (kPresent<KeyRope> && Config::cache == kLengths)
        for (int64_t token = 0; token < tokens(); ++token)
          if (uint64_t(position(row, token)) >=
              uint64_t(min(key_rope.cos.sizes[2], key_rope.sin.sizes[2])))
            return false;
    }
    return true;
  }

  // One head of one cache.
  void update(int64_t number, bool of_values) const {
    const Cache &from = of_values ? past_values : past_keys, &to = of_values ? values : keys;
    const Index head = {number / Config::groups, number % Config::groups, 0};
    const Sequence own = sequence(head.batch);
    const int64_t held = from.sizes[2], count = of_values ? value.sizes[2] : added();
    const int64_t start = Config::cache == kConcat ? held : only_reads() ? own.end : own.start;
    const int64_t end = start + count, width = to.cols();
    Element *before = from.data + number * held * width, *after = rows_at(to, head).data;
    const int64_t kept = Config::cache == kScatter ? past() : start;
    if (before != after && kept) std::memmove(after, before, kept * width * sizeof(Element));
    if (Config::cache == kLengths && before != after)
      std::memset(after + end * width, 0, (to.sizes[2] - end) * width * sizeof(Element));
    for (int64_t token = 0; token < count; ++token) {
      const Index at = {head.batch, head.head, token};
      const auto row = dense_row<Element>(after + (start + token) * width, width);
      if (of_values) copy(rows_at(value, at), row, 0, Config::value_width);
      else prepare<Config>(key, key_rope, at, position(at.batch, token), row);
    }
  }

  Status update() const {
    const int64_t heads = batch() * Config::groups;
    const bool is_shared = past_keys.data == keys.data || past_values.data == values.data;
    const int64_t rows = added() + (is_shared ? 0 : keys.sizes[2]);
    // Where a cache grows inside its own memory, each head moves over the one after it.
    const bool overlaps = is_shared && past() != keys.sizes[2];
    auto run_range = [&](int64_t begin, int64_t end) {
      while (end-- > begin) update(end % heads, end / heads);
    };
    if (overlaps || heads * rows < 2 * config.rows_per_task) return run_range(0, 2 * heads), kOk;
    return for_each_range(config.parallel_for, 2 * heads, ceil_div(2 * config.rows_per_task, rows),
                          run_range);
  }

  // The keys that the lengths, the order and the window leave to a token.
  Extent allowed(int64_t row, int64_t token) const {
    const Sequence own = sequence(row);
    const int64_t last = Config::causal ? own.offset + token + 1 : own.end;
    const int64_t first = Config::window ? max(last - Config::window, 0) : 0;
    return {first, max(min(last, own.end), first)};
  }

  // Those of them that can count beside the mask.
  Extent visible(Index query, Extent extent) const {
    if constexpr (kPresent<Masks>) {
      if (!extent.size()) return extent;
      const auto bias = mask.bias(query, extent.end);
      Extent own = bias.above(mask.hidden);
      own.first = max(own.first, extent.first);
      if (bias.reaches(mask.seen, own)) return own;
    }
    return extent;
  }

  Index query_at(int64_t number, int64_t query) const {
    return {number / Config::groups, number % Config::groups * kSharing + query % kSharing,
            query / kSharing};
  }

  static Extent spanning(const Extent* extents, int64_t count) {
    Extent all = {INT64_MAX, 0};
    for (const Extent* own = extents; own < extents + count; ++own)
      if (own->size() > 0) all = {min(all.first, own->first), max(all.end, own->end)};
    return {min(all.first, all.end), all.end};
  }

  // Queries past `count` repeat the last one.
  OPGRAFT_APART void gather(int64_t number, int64_t first, int64_t count, int64_t slice,
                            int64_t slices, Gathered<Config>* gathered) const {
    Query<Config> queries[kTile];
    Extent limits[kTile], extents[kTile];
    auto index_of = [&](int64_t q) { return query_at(number, first + min(q, count - 1)); };
    for (int64_t q = 0; q < ceil_div(count, kQueries) * kQueries; ++q) {
      const Index at = index_of(q);
      Element rounded[Config::width];
      const auto row = dense_row<Element>(rounded, Config::width);
      prepare<Config>(x, query_rope, at, position(at.batch, at.token), row);
      for_each_vector(0, Config::width, [&](int64_t c, int64_t lanes) OPGRAFT_LAMBDA {
        queries[q].channels[c / kLanes] = row.load(0, c, lanes);
      });
      bool is_as_before = q && index_of(q - 1).token == at.token;
      if constexpr (kPresent<Masks>) is_as_before &= mask.is_same_for_all_heads();
      limits[q] = allowed(at.batch, at.token);
      extents[q] = is_as_before ? extents[q - 1] : visible(at, limits[q]);
      gathered[q].clear();
      if (Config::sinks && !slice) gathered[q].top = Floats{}, gathered[q].totals[0] = 1;
      if constexpr (kPresent<Sinks>)
        if (!slice) gathered[q].top = splat(sinks.load(0, at.head, 1)[0]);
    }

    const Index head = {number / Config::groups, number % Config::groups, 0};
    const auto own_keys = rows_at(keys, head), own_values = rows_at(values, head);
    const Extent all = spanning(extents, count).share(slice, slices);
    Block<Config> block;
    Floats turned[Config::transposes_keys ? ceil_div(Config::width, kLanes) * kLanes : 1]
                 [Config::block_k / kLanes];
    for (int64_t start = all.first; start < all.end; start += Config::block_k) {
      const int64_t end = min(start + Config::block_k, all.end);
      if constexpr (Config::transposes_keys) block.turn(own_keys, own_values, {start, end}, turned);
      for (int64_t query = 0; query < count; query += kQueries) {
        const Extent own = spanning(extents + query, kQueries);
        if (own.first >= end || own.end <= start) continue;
        block.cached = {start, min(end, own.end)};
        if constexpr (Config::transposes_keys) block.multiply(queries + query, turned);
        else block.multiply(queries + query, own_keys, own_values);
        for (int q = 0; q < kQueries; ++q)
          weigh(block, q, index_of(query + q), limits[query + q], gathered[query + q]);
        block.add_values(gathered + query, own_keys, own_values,
                         Config::transposes_keys ? -1 : all.end - 1);
      }
    }
  }

  OPGRAFT_INLINE void weigh(Block<Config>& block, int q, Index at, Extent limit,
                            Gathered<Config>& gathered) const {
    const float factor = Config::capped ? scale / cap : scale;
    const auto bias = [&] {
      if constexpr (kPresent<Masks>) return mask.bias(at, block.cached.end);
      else return Absent{};
    }();
    block.weigh(q, gathered, [&](Floats scores, int64_t start) OPGRAFT_LAMBDA {
      scores *= factor;
      if constexpr (Config::capped) scores = cap * tanh(scores);
      if constexpr (kPresent<Masks>) {
        const Floats own = bias.load(start);
        scores =
            biased(scores, Config::lowest_hides ? (own <= kLowest ? splat(kNothing) : own) : own);
      }
      if (start >= limit.first && start + kLanes <= limit.end) return scores;
      const Floats lane = lane_numbers(EachLane{});
      return lane >= float(limit.first - start) && lane < float(limit.end - start)
                 ? scores
                 : splat(kNothing);
    });
  }

  Status attend() const {
    const int64_t groups = batch() * Config::groups, queries = kSharing * tokens();
    const int64_t tiles = ceil_div(queries, kTile);
    int64_t rows = 0;
    for (int64_t row = 0; row < batch(); ++row)
      rows +=
          Config::groups * tiles *
          (Config::window ? min(sequence(row).end, Config::window + tokens()) : sequence(row).end);
    const int64_t worthwhile_threads = max(rows / config.rows_per_task, 1);
    const int64_t slices = min(worthwhile_threads, ceil_div(config.split_k, batch() * tiles)),
                  tasks = groups * tiles * slices;
    const Buffer<Gathered<Config>> parts(slices > 1 ? tasks * kTile : 0);
    if (!parts) return kOutOfMemory;

    auto finish = [&](int64_t tile, Gathered<Config>* gathered) {
      for (int64_t q = 0, first = tile % tiles * kTile; q < min(kTile, queries - first); ++q) {
        for (int64_t slice = 1; slice < slices; ++slice)
          gathered[q].add(gathered[slice * kTile + q]);
        gathered[q].store(rows_at(out, query_at(tile / tiles, first + q)));
      }
    };
    auto run_tasks = [&](int64_t task, int64_t end) {
      Gathered<Config> whole[kTile];
      for (; task < end; ++task) {
        const int64_t tile = task / slices, first = tile % tiles * kTile;
        gather(tile / tiles, first, min(kTile, queries - first), task % slices, slices,
               slices > 1 ? parts.data() + task * kTile : whole);
        if (slices == 1) finish(tile, whole);
      }
    };
    const Status status =
        for_each_range(config.parallel_for, tasks, ceil_div(tasks, worthwhile_threads), run_tasks);
    for (int64_t tile = 0; !status && slices > 1 && tile < groups * tiles; ++tile)
      finish(tile, parts.data() + tile * slices * kTile);
    return status;
  }

  Status run() {
    if (!fits()) return kMismatch;
    if (!is_inside()) return kOutsideCache;
    if (const Status status = update(); status || !tokens()) return status;
    if constexpr (kPresent<Masks>)
      if (mask.values.cols() < scored()) {  // It has one value for all keys.
        auto& given = mask.values;
        const Buffer<std::remove_pointer_t<decltype(given.data)>> repeated(given.rows() * scored());
        if (!repeated) return kOutOfMemory;
        for (int64_t at = 0; at < given.rows() * scored(); ++at)
          repeated.data()[at] = given.data[at / scored()];
        for (int axis = 0; axis < 3; ++axis) given.strides[axis] *= scored();
        given.data = repeated.data();
        return attend();
      }
    return attend();
  }
};

template <class Config, class X, class Key, class Value, class QueryRope, class KeyRope,
          class Masks, class Sinks, class Starts, class Lengths, class Total, class Ids,
          class Cache, class Out>
Status attend_cached(const Config& config, X x, Key key, Value value, QueryRope query_rope,
                     KeyRope key_rope, Masks mask, Sinks sinks, Starts starts, Lengths lengths,
                     Total total, Ids ids, Cache past_keys, Cache past_values, Cache keys,
                     Cache values, Out out, float scale, float cap) {
  using Attention = CachedAttention<Config, X, Key, Value, QueryRope, KeyRope, Masks, Sinks, Starts,
                                    Lengths, Total, Ids, Cache, Out>;
  return Attention{config, x,      key,     value, query_rope, key_rope,  mask,
                   sinks,  starts, lengths, total, ids,        past_keys, past_values,
                   keys,   values, out,     scale, cap}
      .run();
}

}  // namespace opgraft
