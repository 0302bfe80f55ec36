// Activation functions on vectors of fp32. Each keeps a NaN, and is finite for a finite argument.
#pragma once

#include <initializer_list>

#include "vector.h"

namespace opgraft {

// A NaN fails both comparisons, and so passes through.
OPGRAFT_INLINE Floats clamp(Floats x, float low, float high) {
  x = x < low ? splat(low) : x;
  return x > high ? splat(high) : x;
}

OPGRAFT_INLINE Floats exp(Floats x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer, and leaves it in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  x = clamp(x, -86.0f, 89.0f);
  const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * r + term;
  // 2^(n - 1) is a normal number for every n here, and the last doubling overflows where it should.
  return series * (Floats)(((Words)shifted + 126) << 23) * 2.0f;
}

// Abramowitz and Stegun's formula 7.1.26, with an absolute error below 1.5e-7.
OPGRAFT_INLINE Floats erfc_of_magnitude(Floats x) {
  const Floats t = 1.0f / (1.0f + 0.3275911f * (x < 0 ? -x : x));
  Floats series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = series * t + term;
  return x * x > 86.0f ? Floats{} : series * t * exp(-x * x);
}

// Near 0 the quotient would cancel, and a series takes over.
OPGRAFT_INLINE Floats tanh(Floats x) {
  const Floats square = x * x;
  const Floats tail = 2 / 15.0f + square * (-17 / 315.0f + square * (62 / 2835.0f));
  const Floats series = x + x * square * (-1 / 3.0f + square * tail);
  return square < 1 / 16.0f ? series : 1 - 2 / (exp(2 * clamp(x, -20, 20)) + 1);
}

OPGRAFT_INLINE Floats relu(Floats x) { return x < 0 ? Floats{} : x; }
OPGRAFT_INLINE Floats relu6(Floats x) { return clamp(x, 0, 6); }
OPGRAFT_INLINE Floats silu(Floats x) { return x / (1.0f + exp(-x)); }
OPGRAFT_INLINE Floats hardswish(Floats x) { return x * (relu6(x + 3.0f) / 6.0f); }

OPGRAFT_INLINE Floats gelu(Floats x) {
  const Floats tail = 0.5f * erfc_of_magnitude(x * 0.70710678f);
  return x * (x < 0 ? tail : 1.0f - tail);
}

// (1 + tanh(u)) / 2 = sigmoid(2 u)
OPGRAFT_INLINE Floats gelu_tanh(Floats x) {
  return x / (1.0f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
}

}  // namespace opgraft
