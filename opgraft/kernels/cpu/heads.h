// Rows of tensors with heads. A query or a key is normalised and rotated on the way.
#pragma once

#include "rms_norm.h"
#include "rope.h"

namespace opgraft {

// A row of a tensor of [batch, heads, tokens, channels].
struct Index {
  int64_t batch, head, token;
};

// The rows of one head, from the token `at` on.
template <class T, bool kDense>
OPGRAFT_INLINE Matrix<T, kDense> rows_at(const Strided<T, 4, kDense>& tensor, Index at) {
  const int64_t* strides = tensor.strides;
  return {{tensor.sizes[2] - at.token, tensor.sizes[3], strides[2], strides[3]},
          tensor.data + at.batch * strides[0] + at.head * strides[1] + at.token * strides[2]};
}

template <class T>
OPGRAFT_INLINE Matrix<T, true> dense_row(void* data, int64_t width) {
  return {{1, width, 0, 1}, static_cast<T*>(data)};
}

template <class T, bool kDense>
OPGRAFT_INLINE Strided<T, 1, kDense> first_row(const Matrix<T, kDense>& rows) {
  return {{rows.cols}, {rows.col_stride}, rows.data};
}

template <class Result, int64_t kStart, class Cos, class Sin>
struct Rope {
  using Element = Result;
  Cos cos;
  Sin sin;

  template <class Config, class From, class To>
  OPGRAFT_INLINE void run(const From& from, const To& to, Index at) const {
    rotation<kStart>(first_row(to), first_row(from), first_row(rows_at(cos, at)),
                     first_row(rows_at(sin, at)))
        .template run<Config>(0);
  }
};

template <class Result, int64_t kStart, class Cos, class Sin>
Rope<Result, kStart, Cos, Sin> rope(Cos cos, Sin sin) {
  return {cos, sin};
}

// A query, a key or a value, with its norm and its rotation if it has them.
template <class X, class Norm, class Rope>
struct Projected {
  X x;
  Norm norm;
  Rope rope;

  // `spare` has room for a row of fp32, and for a second if it is rotated.
  template <class Config, int64_t kWidth = Config::width, class To>
  void prepare(Index at, float* spare, const To& to) const {
    auto finish = [&](const auto& row) OPGRAFT_LAMBDA {
      if constexpr (kPresent<Rope>) {
        const auto rotated = dense_row<typename Rope::Element>(spare + kWidth, kWidth);
        rope.template run<Config>(row, rotated, at);
        copy(rotated, to, 0, kWidth);
      } else {
        copy(row, to, 0, kWidth);
      }
    };
    if constexpr (kPresent<Norm>) {
      const auto normed = dense_row<typename Norm::Element>(spare, kWidth);
      const int64_t heads = Config::norms_span_heads ? x.sizes[1] : 1;
      const int64_t first = Config::norms_span_heads ? 0 : at.head;
      float means = 0;
      for (int64_t head = first; head < first + heads; ++head) {
        const auto row = rows_at(x, {at.batch, head, at.token});
        means += mean_of<1>(kWidth, [&](int64_t col, int64_t count) OPGRAFT_LAMBDA {
          return row.load(0, col, count) * row.load(0, col, count);
        });
      }
      const auto own = rows_at(x, at);
      auto read = [&](int64_t col, int64_t count) OPGRAFT_LAMBDA { return own.load(0, col, count); };
      norm.scale(read, norm.root_of(means / heads), normed, 0, 0, (at.head - first) * kWidth);
      finish(normed);
    } else {
      finish(rows_at(x, at));
    }
  }
};

template <class X, class Norm, class Rope>
Projected<X, Norm, Rope> projected(X x, Norm norm, Rope rope) {
  return {x, norm, rope};
}

}  // namespace opgraft
