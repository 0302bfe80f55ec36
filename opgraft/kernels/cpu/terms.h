// The terms of a quantised weight's formula. Each is a function of (row, col, count) that gives a
// vector, whose lanes go on from that element of the matrix in steps that are fixed in its type.
#pragma once

#include "activations.h"
#include "call.h"

namespace opgraft {

using int8 = int8_t;
using uint8 = uint8_t;
using int16 = int16_t;
struct e4m3 { uint8_t bits; };
struct e5m2 { uint8_t bits; };
struct e8m0 { uint8_t bits; };
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

template <int64_t... kValue>
struct List {
  static constexpr int kSize = sizeof...(kValue);
  static constexpr int64_t kAt[] = {kValue..., 0};
};

// `Digits` lists a size and a stride for each, the least significant first.
template <class Digits>
OPGRAFT_INLINE int64_t position(uint64_t index) {
  int64_t total = 0;
  OPGRAFT_UNROLL for (int at = 0; at < Digits::kSize; at += 2) {
    total += (at + 2 == Digits::kSize ? index : index % Digits::kAt[at]) * Digits::kAt[at + 1];
    index /= Digits::kAt[at];
  }
  return total;
}

template <int64_t kStart, class Rows, class Cols>
struct Place {
  static OPGRAFT_INLINE uint64_t of(int64_t row, int64_t col) {
    return kStart + position<Rows>(row) + position<Cols>(col);
  }
};

// An element's bits. An integer keeps its value, as far as 32 bits hold it.
template <class T>
OPGRAFT_INLINE uint32_t word_of(const T* element) {
  if constexpr (std::is_same_v<T, int64>) return max(min(*element, INT32_MAX), INT32_MIN);
  else if constexpr (std::is_integral_v<T>) return *element;
  else if constexpr (std::is_same_v<T, fp32>) return ((Words)splat(*element))[0];
  else return element->bits;
}

// The same for neighbouring elements, which need not be aligned.
template <class T>
OPGRAFT_INLINE Words words_of(const void* elements, int64_t count = kLanes) {
  using Raw =
      std::conditional_t<sizeof(T) == 1, Bytes, std::conditional_t<sizeof(T) == 2, Halves, Words>>;
  const Raw read = first_bytes<Raw>(elements, count * sizeof(T));
  if constexpr (sizeof(T) == 4) return read;
  else if constexpr (std::is_same_v<T, int8>) return sign_extend(read);
  else if constexpr (std::is_same_v<T, int16>)
    return (Words)((Ints)(zero_extend(read) << 16) >> 16);
  else return zero_extend(read);
}

// Bytes with their sign in the upper half.
OPGRAFT_INLINE Halves halves_of(const void* elements) {
  typedef int8_t Signed __attribute__((vector_size(kLanes)));
  Signed read;
  std::memcpy(&read, elements, sizeof read);
#if OPGRAFT_LANES == 16 && defined(OPGRAFT_X86)
  return (Halves)_mm256_cvtepi8_epi16((__m128i)read);
#else
  return __builtin_convertvector(read, Halves);
#endif
}

// As an fp16 that is 256 times as small. Only the two codes of all ones are NaN.
OPGRAFT_INLINE Floats widen_e4m3(Halves signed_codes) {
  const Halves bits = signed_codes << 7 & 0xbf80;
  return widen_fp16(bits | ((bits + 0x80) & 0x4000)) * 256.0f;
}

template <class T>
OPGRAFT_INLINE Floats value_of(Words words) {
  if constexpr (std::is_integral_v<T>) return __builtin_convertvector((Ints)words, Floats);
  if constexpr (std::is_same_v<T, fp32>) return (Floats)words;
  if constexpr (std::is_same_v<T, bf16>) return (Floats)(words << 16);
  if constexpr (std::is_same_v<T, e8m0>)
    return (Floats)(words << 23 | ((words == 0 || words == 255) & 1 << 22));
  const Halves halves = __builtin_convertvector(words, Halves);
  if constexpr (std::is_same_v<T, e4m3>) return widen_e4m3(halves | (halves & 0x80) << 1);
  return widen_fp16(std::is_same_v<T, e5m2> ? halves << 8 : halves);
}

// `((element >> shift) + kAdd) % 2^kBits`, with a shift for each `position % repeat`.
template <int kBits, int kAdd, class Shifts>
struct Field {
  static OPGRAFT_INLINE uint32_t shift(uint64_t place) {
    if constexpr (kBits > 0) return Shifts::kAt[place % Shifts::kSize];
    return 0;
  }
  static OPGRAFT_INLINE Words of(Words shifted) {
    return (shifted + kAdd) & uint32_t((1ull << kBits) - 1);
  }
  // Whether the shift of a `T` leaves the value alone, so that it needs no mask.
  template <class T>
  static constexpr bool is_last(int shift) {
    return std::is_unsigned_v<T> && kAdd == 0 && shift + kBits == 8 * sizeof(T);
  }
  static constexpr bool kIsWhole = kBits == 0;
};

// Each lane is `kRows` and `kCols` on from the last. Where they are the same for all vectors, the
// lists say how far each lane's element and shift are from the first's. `kHalf` is 0 or 1 if each
// is that one of a pair of 16-bit values.
template <int kRows, int kCols, class Offsets, class Shifts, int kHalf>
struct Lanes {
  static constexpr int kRowStep = kRows, kColStep = kCols;
  static constexpr bool kAreRegular = Offsets::kSize > 0;

  // Whether no lane's element lies past its own number, so that a part of a vector can be loaded.
  template <class T, int... kLane>
  static constexpr bool are_dense(std::integer_sequence<int, kLane...>) {
    if constexpr (kAreRegular && sizeof(T) <= 4)
      return (
          (Offsets::kAt[kLane] >= 0 &&
           (kLane == 0 || uint64_t(Offsets::kAt[kLane] - Offsets::kAt[max(kLane - 1, 0)]) <= 1)) &&
          ...);
    return false;
  }

  template <class T, int... kLane>
  static OPGRAFT_INLINE Words load(const T* first, int64_t count,
                                   std::integer_sequence<int, kLane...>) {
    constexpr int kAhead = 512;
    if constexpr (are_dense<T>(std::integer_sequence<int, kLane...>{})) {
      prefetch(first, kAhead);
      // GCC 12 crashes on the shuffle of one element, if the CPU has fewer lanes than we.
      if constexpr (Offsets::kAt[kLanes - 1] == 0) return Words{} + word_of(first);
      constexpr bool kTouch = Offsets::kAt[kLanes - 1] == kLanes - 1;
      const Floats words = (Floats)words_of<T>(first, kTouch ? count : Offsets::kAt[count - 1] + 1);
      return (Words)shuffle<Offsets::kAt[kLane]...>(words, words);
    } else if constexpr (kHalf >= 0) {
      prefetch(first, kAhead);
      return words_of<int32>(first - kHalf) >> 16 * kHalf & 0xffff;
    }
    return Words{word_of(first + Offsets::kAt[kLane])...};
  }
  template <int... kLane>
  static OPGRAFT_INLINE Words shifts(std::integer_sequence<int, kLane...>) {
    return Words{uint32_t(Shifts::kAt[kLane])...};
  }
};

// `Sizes` lists the part's columns and its two strides, the repeat, and the digit of the index.
template <class T, class Where, class Sizes, class Bits, class Each, class Index, class Shift>
struct Read {
  static constexpr uint64_t kCols = Sizes::kAt[0], kRepeat = Sizes::kAt[3];
  static constexpr int64_t kIndexSize = Sizes::kAt[4], kIndexStride = Sizes::kAt[5];
  const T* data;
  Index index;
  Shift shift;

  OPGRAFT_INLINE const T* at(uint64_t place) const {
    const uint64_t element = place / kRepeat;
    return data + element / kCols * Sizes::kAt[1] + element % kCols * Sizes::kAt[2];
  }

  // `valid` is cleared where the index is out of range.
  OPGRAFT_INLINE Words words(int64_t row, int64_t col, int64_t count, Ints* valid = nullptr) const {
    Ints picks = {};
    if constexpr (kPresent<Index>) {
      picks = (Ints)index.words(row, col, count);
      picks = picks < 0 ? picks + int32_t(kIndexSize) : picks;
      *valid = (Words)picks < uint32_t(kIndexSize);
      picks &= *valid;
    }
    Words words = {}, shifts = {};
    bool is_regular = false;
    if constexpr (Each::kAreRegular) {
      if ((is_regular = count == kLanes || Each::template are_dense<T>(EachLane{}))) {
        const uint64_t place = Where::of(row, col) + picks[0] * kIndexStride;
        words = Each::load(at(place), count, EachLane{});
        shifts = Bits::shift(place) + Each::shifts(EachLane{});
      }
    }
    if (!is_regular) {
      uint32_t elements[kLanes] = {}, counts[kLanes] = {};
      for (int lane = 0; lane < count; ++lane) {
        const uint64_t place = Where::of(row + lane * Each::kRowStep, col + lane * Each::kColStep) +
                               picks[lane] * kIndexStride;
        elements[lane] = word_of(at(place)), counts[lane] = Bits::shift(place);
      }
      std::memcpy(&words, elements, sizeof words);
      std::memcpy(&shifts, counts, sizeof shifts);
    }
    if constexpr (Bits::kIsWhole) return words;
    if constexpr (kPresent<Shift>) {
      const Words given = shift.words(row, col, count);
      words = (Words)((Ints)words >> (Ints)(given < 31 ? given : Words{} + 31));
    }
    return Bits::of((Words)((Ints)words >> (Ints)shifts));
  }

  OPGRAFT_INLINE Floats operator()(int64_t row, int64_t col, int64_t count) const {
    Ints valid;
    const Floats values = value_of<T>(words(row, col, count, &valid));
    if constexpr (kPresent<Index>) return valid ? values : splat(__builtin_nanf(""));
    return values;
  }
};

template <class Where, class Sizes, class Bits, class Each, class Part, class Index, class Shift>
OPGRAFT_INLINE auto read(Part part, Index index, Shift shift) {
  return Read<typename Part::Element, Where, Sizes, Bits, Each, Index, Shift>{part.data, index,
                                                                              shift};
}

// A value for each code of up to four bits. Fewer bits repeat it, so higher ones need no mask.
struct Table {
  float values[16];

  OPGRAFT_INLINE Floats operator()(Words codes) const {
    Floats parts[16 / kLanes];
    std::memcpy(parts, values, sizeof parts);
#ifndef __clang__
    if constexpr (kLanes == 16) return __builtin_shuffle(parts[0], codes);
    else if constexpr (kLanes == 8)
      return __builtin_shuffle(parts[0], parts[16 / kLanes - 1], codes);
#endif
    Floats picked;
    OPGRAFT_UNROLL for (int lane = 0; lane < kLanes; ++lane)
      picked[lane] = values[codes[lane] % 16];
    return picked;
  }
};

template <class... Values>
Table table(Values... values) { return {{values...}}; }

// From a term that has the values along its first row.
template <int kEntries, int kAdd, class Term>
OPGRAFT_INLINE Table stored_table(Term term) {
  Table table;
  for (int code = 0; code < 16; ++code)
    table.values[code] = term(0, (code + kAdd) % kEntries, 1)[0];
  return table;
}

#define OPGRAFT_TERM [=](int64_t row, int64_t col, int64_t count) OPGRAFT_LAMBDA

template <class Index>
OPGRAFT_INLINE auto lookup(Table values, Index index) {
  return OPGRAFT_TERM { return values(index.words(row, col, count)); };
}

OPGRAFT_INLINE auto number(float value) { return OPGRAFT_TERM { return splat(value); }; }

template <char kSign, class Lhs, class Rhs>
OPGRAFT_INLINE auto arithmetic(Lhs lhs, Rhs rhs) {
  return OPGRAFT_TERM {
    const Floats a = lhs(row, col, count), b = rhs(row, col, count);
    return kSign == '+' ? a + b : kSign == '-' ? a - b : kSign == '*' ? a * b : a / b;
  };
}

template <class T, class Term>
OPGRAFT_INLINE auto rounded(Term term) {
  return OPGRAFT_TERM { return round_to<T>(term(row, col, count)); };
}

// Exact for whole numbers. Two factors reach the subnormal ones too.
template <class Term>
OPGRAFT_INLINE auto power_of_two(Term term) {
  return OPGRAFT_TERM {
    const Floats exponent = clamp(term(row, col, count), -160.0f, 160.0f);
    const Ints whole = __builtin_convertvector(exponent == exponent ? exponent : Floats{}, Ints);
    const Floats rest = exp((exponent - __builtin_convertvector(whole, Floats)) * 0.693147181f);
    return rest * (Floats)(((whole >> 1) + 127) << 23) *
           (Floats)((whole - (whole >> 1) + 127) << 23);
  };
}

// No vector has rows of both.
template <int64_t kRows, class First, class Rest>
OPGRAFT_INLINE auto stack(First first, Rest rest) {
  return OPGRAFT_TERM {
    return row < kRows ? first(row, col, count) : rest(row - kRows, col, count);
  };
}

}  // namespace opgraft
