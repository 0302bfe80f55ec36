// What a kernel is handed: strided matrices, and the host's thread pool. It owns no threads.
#pragma once

#include <cstdlib>

#include "vector.h"

namespace opgraft {

enum Status { kOk = 0, kOutOfMemory = 1, kThreadPoolFailed = 2, kOutsideCache = 3, kMismatch = 4 };

// Calls `body` on ranges that cover [begin, end), none shorter than `grain`. Returns 0 on success.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t, int64_t, void*), void* context);

// Strides count elements.
struct Layout {
  int64_t rows, cols, row_stride, col_stride;
};

// An optional operand that this call does not have.
struct Absent {};

template <class T>
constexpr bool kPresent = !std::is_same_v<T, Absent>;

// `kDense` promises that neighbouring columns touch in memory. No alignment is assumed.
template <class T, bool kDense>
struct Matrix : Layout {
  using Element = T;
  T* data;

  OPGRAFT_INLINE T* at(int64_t row, int64_t col) const {
    return data + row * row_stride + (kDense ? col : col * col_stride);
  }

  // `count` elements as they are stored, and zeros in the rest of a `Vector`.
  template <class Vector>
  OPGRAFT_INLINE Vector read(int64_t row, int64_t col, int64_t count) const {
    constexpr int kElements = sizeof(Vector) / sizeof(T);
    Vector vector;
    if (kDense && count == kElements) {
      std::memcpy(&vector, at(row, col), sizeof vector);
    } else {
      T elements[kElements] = {};
      for (int64_t i = 0; i < count; ++i) elements[i] = *at(row, col + i);
      std::memcpy(&vector, elements, sizeof vector);
    }
    return vector;
  }

  OPGRAFT_INLINE Floats load(int64_t row, int64_t col, int64_t count) const {
    return widen<T>(read<Stored<T>>(row, col, count));
  }

  OPGRAFT_INLINE void store(int64_t row, int64_t col, int64_t count, Floats values) const {
    const Stored<T> stored = narrow<T>(values);
    if constexpr (kDense) {
      std::memcpy(at(row, col), &stored, count * sizeof(T));
    } else {
      T elements[kLanes];
      std::memcpy(elements, &stored, sizeof stored);
      for (int64_t i = 0; i < count; ++i) *at(row, col + i) = elements[i];
    }
  }
};

// Its last axis is the columns, and the others number its rows. A vector is the same for every row.
template <class T, int kRank, bool kDense>
struct Strided {
  int64_t sizes[kRank], strides[kRank];
  T* data;

  int64_t cols() const { return sizes[kRank - 1]; }
  int64_t rows() const {
    int64_t count = 1;
    for (int axis = 0; axis < kRank - 1; ++axis) count *= sizes[axis];
    return count;
  }

  OPGRAFT_INLINE Matrix<T, kDense> row(int64_t index) const {
    int64_t offset = 0;
    OPGRAFT_UNROLL for (int axis = kRank - 2; axis > 0; --axis) {
      offset += index % sizes[axis] * strides[axis];
      index /= sizes[axis];
    }
    if (kRank > 1) offset += index * strides[0];
    return {{1, cols(), 0, strides[kRank - 1]}, data + offset};
  }

  OPGRAFT_INLINE Floats load(int64_t index, int64_t col, int64_t count) const {
    return row(index).load(0, col, count);
  }
};

// Aligned memory for one call. It is false if there was none to be had.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count)
      : data_(static_cast<T*>(std::aligned_alloc(64, (count * sizeof(T) / 64 + 1) * 64))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { std::free(data_); }

  explicit operator bool() const { return data_; }
  T* data() const { return data_; }

 private:
  T* data_;
};

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

enum Cache { kFirstLevel = 3, kSecondLevel = 2 };

// The address may lie outside the tensor: a prefetch never faults.
template <Cache kInto = kFirstLevel>
OPGRAFT_INLINE void prefetch(const void* address, int64_t bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(address) + bytes_ahead), 0, kInto);
}

// Calls `body(start, count)` in steps over [begin, end). Only the last count is not a constant.
template <int kStep = kLanes, class Body>
OPGRAFT_INLINE void for_each_vector(int64_t begin, int64_t end, Body body) {
  for (; begin + kStep <= end; begin += kStep) body(begin, kStep);
  if (begin < end) body(begin, end - begin);
}

// Calls `body(begin, end)` on ranges that cover [0, count), on the host's threads.
template <class Body>
Status for_each_range(ParallelFor parallel_for, int64_t count, int64_t grain, Body body) {
  auto call_back = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  return parallel_for(0, count, grain, call_back, &body) ? kThreadPoolFailed : kOk;
}

// Calls `body(row)` for each row. Few are not worth waking a thread for.
template <class Body>
Status for_each_row(ParallelFor parallel_for, int64_t rows, Body body) {
  constexpr int64_t kFew = 16;
  auto run_range = [&](int64_t begin, int64_t end) {
    for (; begin < end; ++begin) body(begin);
  };
  if (rows > kFew) return for_each_range(parallel_for, rows, kFew, run_range);
  run_range(0, rows);
  return kOk;
}

// Calls `body(token, channel)` with the first corner of each tile of `out`, on the host's threads.
template <class Config, class Body>
Status for_each_tile(const Config& config, const Layout& out, Body body) {
  const int64_t across = ceil_div(out.cols, config.tile_channels);
  auto run_range = [&](int64_t begin, int64_t end) {
    int64_t token = begin / across * Config::tile_tokens;
    int64_t channel = begin % across * config.tile_channels;
    for (; begin < end; ++begin) {
      body(token, channel);
      channel += config.tile_channels;
      if (channel >= out.cols) token += Config::tile_tokens, channel = 0;
    }
  };
  const int64_t tiles = ceil_div(out.rows, Config::tile_tokens) * across;
  return for_each_range(config.parallel_for, tiles, config.tiles_per_task, run_range);
}

}  // namespace opgraft
