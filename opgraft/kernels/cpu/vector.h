// Vectors of fp32 lanes: exact conversions of the 16-bit types, and reductions in a fixed order.
//
// Everything is written in compiler vector extensions, so any lane count runs on any CPU. Where the
// instruction set has a shorter way for that lane count, it is used instead.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define OPGRAFT_INLINE inline __attribute__((always_inline))
// Gives a hot loop all the registers: inlined, it would share them with its caller's constants.
#define OPGRAFT_APART __attribute__((noinline))
// Marks a lambda whose body must be specialised for a constant count.
#define OPGRAFT_LAMBDA __attribute__((always_inline))
#define OPGRAFT_UNROLL _Pragma("GCC unroll 32")

namespace opgraft {

struct bf16 { uint16_t bits; };
struct fp16 { uint16_t bits; };
using fp32 = float;
using int32 = int32_t;
using int64 = int64_t;

constexpr int kLanes = OPGRAFT_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

// A vector of T as it lies in memory.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, fp32>, Floats, Halves>;

#if OPGRAFT_LANES == 16 && defined(__AVX512F__)
#define OPGRAFT_X86(name) _mm512_##name
using X86Halves = __m256i;
#elif OPGRAFT_LANES == 8 && defined(__AVX2__) && defined(__F16C__)
#define OPGRAFT_X86(name) _mm256_##name
using X86Halves = __m128i;
#endif

OPGRAFT_INLINE Floats splat(float value) { return value - Floats{}; }

// So many bytes from memory, and zeros after them.
template <class Vector>
OPGRAFT_INLINE Vector first_bytes(const void* bytes, int64_t count) {
  Vector vector = {};
#if OPGRAFT_LANES == 16 && defined(__AVX512BW__)
  if (count < int64_t(sizeof vector)) {
    const __m512i masked = _mm512_maskz_loadu_epi8((1ull << count) - 1, bytes);
    std::memcpy(&vector, &masked, sizeof vector);
    return vector;
  }
#else
  // A short copy goes through the stack, where the vector's load then waits for it to retire.
  if constexpr (sizeof vector > sizeof(uint64_t)) {
    if (__builtin_constant_p(count) && count <= int64_t(sizeof(uint64_t))) {
      typedef uint64_t Longs __attribute__((vector_size(sizeof(Vector))));
      uint64_t first = 0;
      std::memcpy(&first, bytes, count);
      return (Vector)Longs{first};
    }
  }
#if OPGRAFT_LANES == 8 && defined(__AVX2__)
  if constexpr (sizeof vector == sizeof(Words)) {
    if (count < int64_t(sizeof vector) && count % 4 == 0) {
      const auto wanted = Words{0, 4, 8, 12, 16, 20, 24, 28} < uint32_t(count);
      return (Vector)_mm256_maskload_epi32(static_cast<const int*>(bytes), (__m256i)wanted);
    }
  }
#endif
#endif
  std::memcpy(&vector, bytes, count);
  return vector;
}

OPGRAFT_INLINE Words zero_extend(Halves halves) {
#ifdef OPGRAFT_X86
  return (Words)OPGRAFT_X86(cvtepu16_epi32)((X86Halves)halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

OPGRAFT_INLINE Words zero_extend(Bytes bytes) {
#ifdef OPGRAFT_X86
  __m128i padded = {};
  std::memcpy(&padded, &bytes, sizeof bytes);
  return (Words)OPGRAFT_X86(cvtepu8_epi32)(padded);
#else
  return __builtin_convertvector(bytes, Words);
#endif
}

OPGRAFT_INLINE Words sign_extend(Bytes bytes) {
#ifdef OPGRAFT_X86
  __m128i padded = {};
  std::memcpy(&padded, &bytes, sizeof bytes);
  return (Words)OPGRAFT_X86(cvtepi8_epi32)(padded);
#else
  typedef int8_t Signed __attribute__((vector_size(kLanes)));
  return __builtin_convertvector((Signed)bytes, Words);
#endif
}

OPGRAFT_INLINE Floats widen_fp16(Halves halves) {
#ifdef OPGRAFT_X86
  return (Floats)OPGRAFT_X86(cvtph_ps)((X86Halves)halves);
#else
  const Words bits = zero_extend(halves), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + ((127u - 15) << 23);
  const Words subnormal = (Words)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words not_finite = normal | 0x7f800000;
  const Words widened = magnitude >= 0x7c00 ? not_finite : magnitude < 0x400 ? subnormal : normal;
  return (Floats)(widened | (bits & 0x8000) << 16);
#endif
}

// Drops `kDropped` low bits, rounding to nearest with ties to even.
template <int kDropped>
OPGRAFT_INLINE Words round_off(Words bits) {
  return (bits + ((1u << (kDropped - 1)) - 1) + (bits >> kDropped & 1)) >> kDropped;
}

OPGRAFT_INLINE Halves narrow_fp16(Floats values) {
#ifdef OPGRAFT_X86
  return (Halves)OPGRAFT_X86(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT);
#else
  const Words bits = (Words)values, magnitude = bits & 0x7fffffff;
  const Words normal = round_off<13>(magnitude - ((127u - 15) << 23));
  // The last bit of 0.5 weighs as much as fp16's smallest step, so this add does the rounding.
  const Words subnormal = (Words)((Floats)magnitude + 0.5f) - (Words)splat(0.5f);
  const Words too_large = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words narrowed = magnitude >= (127u + 16) << 23  ? too_large
                         : magnitude < (127u - 14) << 23 ? subnormal
                                                         : normal;
  return __builtin_convertvector(narrowed | (bits >> 16 & 0x8000), Halves);
#endif
}

// In the low half of each word. Rounding could carry a NaN into infinity or zero.
OPGRAFT_INLINE Words bf16_bits(Floats values) {
  return values == values ? round_off<16>((Words)values) : Words{} + 0x7fc0;
}

template <class T>
OPGRAFT_INLINE Floats widen(Stored<T> stored) {
  if constexpr (std::is_same_v<T, bf16>) return (Floats)(zero_extend(stored) << 16);
  else if constexpr (std::is_same_v<T, fp16>) return widen_fp16(stored);
  else return stored;
}

template <class T>
OPGRAFT_INLINE Stored<T> narrow(Floats values) {
  if constexpr (std::is_same_v<T, bf16>) return __builtin_convertvector(bf16_bits(values), Halves);
  else if constexpr (std::is_same_v<T, fp16>) return narrow_fp16(values);
  else return values;
}

// The nearest values that a T can hold.
template <class T>
OPGRAFT_INLINE Floats round_to(Floats values) {
  if constexpr (std::is_same_v<T, bf16>) return (Floats)(bf16_bits(values) << 16);
  else return widen<T>(narrow<T>(values));
}

// Adds the upper half of the lanes to the lower half until one is left: a fixed order.
template <int kCount = kLanes>
OPGRAFT_INLINE float sum_lanes(const void* lanes) {
  if constexpr (kCount == 2) {
    float pair[2];
    std::memcpy(pair, lanes, sizeof pair);
    return pair[0] + pair[1];
  } else {
    typedef float Half __attribute__((vector_size(2 * kCount)));
    Half halves[2];
    std::memcpy(halves, lanes, sizeof halves);
    const Half sum = halves[0] + halves[1];
    return sum_lanes<kCount / 2>(&sum);
  }
}

// Each lane adds the products of one pair of bf16 values in `a` with that pair in `b`.
OPGRAFT_INLINE Floats add_pair_products(Floats sum, Words a, Words b) {
#if OPGRAFT_LANES == 16 && defined(__AVX512BF16__)
  return (Floats)_mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  sum += (Floats)(a & 0xffff0000) * (Floats)(b & 0xffff0000);
  return sum + (Floats)(a << 16) * (Floats)(b << 16);
#endif
}

using EachLane = std::make_integer_sequence<int, kLanes>;

// The lanes of `b` are numbered after those of `a`.
template <int... kPicked>
OPGRAFT_INLINE Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kPicked...);
#else
  return __builtin_shuffle(a, b, Words{kPicked...});
#endif
}

template <int... kLane>
OPGRAFT_INLINE Floats lane_numbers(std::integer_sequence<int, kLane...>) {
  return Floats{kLane...};
}

// The first `count` lanes of `values`, and `rest` in the others.
OPGRAFT_INLINE Floats first_lanes(Floats values, int64_t count, float rest) {
  return lane_numbers(EachLane{}) < float(count) ? values : splat(rest);
}

// Adds lanes that are `kGap` apart. The sums of `a` and of `b` take turns, `kGap` at a time.
template <int kGap, int... kLane>
OPGRAFT_INLINE Floats fold(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane & kGap ? kLanes + kLane - kGap : kLane)...>(a, b) +
         shuffle<(kLane & kGap ? kLanes + kLane : kLane + kGap)...>(a, b);
}

// Lane i is the sum of the lanes of vector i, in fewer steps than `sum_lanes` takes on each.
template <int kCount>
OPGRAFT_INLINE Floats sum_each(const Floats (&vectors)[kCount]) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    Floats folded[kCount / 2];
    OPGRAFT_UNROLL for (int i = 0; i < kCount / 2; ++i)
      folded[i] = fold<kCount / 2>(vectors[i], vectors[i + kCount / 2], EachLane{});
    return sum_each(folded);
  }
}

OPGRAFT_INLINE Floats absolute(Floats values) { return (Floats)((Words)values & 0x7fffffff); }

OPGRAFT_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// The largest lane, in every lane.
template <int kGap = kLanes / 2, int... kLane>
OPGRAFT_INLINE Floats largest(Floats values, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kGap == 0) return values;
  else return largest<kGap / 2>(larger(values, shuffle<(kLane ^ kGap)...>(values, values)), lanes);
}

OPGRAFT_INLINE Floats largest(Floats values) { return largest(values, EachLane{}); }

}  // namespace opgraft
