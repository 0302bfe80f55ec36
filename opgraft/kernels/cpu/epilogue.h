// What happens to a vector of sums before it is stored: scales, an addend, and elementwise steps.
#pragma once

#include "activations.h"
#include "call.h"

namespace opgraft {

// clang-format off
enum class Kind {
  add, sub, mul, over_root, at_least, at_most, plus, leaky_relu, nan_to_zero, minus_inf_to_nan,
  swish, swish_by, relu, relu2, relu6, silu, hardswish, gelu, gelu_tanh
};
// clang-format on

OPGRAFT_INLINE Floats sqrt(Floats x) {
  OPGRAFT_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

// Steps and epilogues are functions of (values, row, first column, count).
template <Kind kKind, class Rounded, class Operand>
auto step(Operand operand, float number) {
  return [=](Floats x, int64_t row, int64_t col, int64_t count) OPGRAFT_LAMBDA {
    if constexpr (kKind == Kind::add) x += operand.load(row, col, count);
    if constexpr (kKind == Kind::sub) x -= operand.load(row, col, count);
    if constexpr (kKind == Kind::mul) x *= operand.load(row, col, count);
    if constexpr (kKind == Kind::over_root) x /= sqrt(operand.load(row, col, count) + number);
    if constexpr (kKind == Kind::at_least) x = x < number ? splat(number) : x;
    if constexpr (kKind == Kind::at_most) x = x > number ? splat(number) : x;
    if constexpr (kKind == Kind::plus) x += number;
    if constexpr (kKind == Kind::leaky_relu) x = x < 0 ? x * number : x;
    if constexpr (kKind == Kind::nan_to_zero) x = x == x ? x : Floats{};
    if constexpr (kKind == Kind::minus_inf_to_nan) x = x < 0 ? x + x * 0.0f : x;
    if constexpr (kKind == Kind::swish) x /= 1.0f + exp(-number * x);
    if constexpr (kKind == Kind::swish_by) x /= 1.0f + exp(-operand.load(0, 0, 1)[0] * x);
    if constexpr (kKind == Kind::relu) x = relu(x);
    if constexpr (kKind == Kind::relu2) x = relu(x) * relu(x);
    if constexpr (kKind == Kind::relu6) x = relu6(x);
    if constexpr (kKind == Kind::silu) x = silu(x);
    if constexpr (kKind == Kind::hardswish) x = hardswish(x);
    if constexpr (kKind == Kind::gelu) x = gelu(x);
    if constexpr (kKind == Kind::gelu_tanh) x = gelu_tanh(x);
    return round_to<Rounded>(x);
  };
}

template <class... Steps>
auto epilogue(Steps... steps) {
  return [=](Floats x, int64_t row, int64_t col, int64_t count) OPGRAFT_LAMBDA {
    ((x = steps(x, row, col, count)), ...);
    return x;
  };
}

template <class Weight, class Finish>
struct Layer {
  Weight weight;
  Finish finish;
};

template <class Rounded, class Weight, class Addend, class Epilogue>
auto layer(Weight weight, Addend addend, float alpha, float beta, Epilogue steps) {
  auto finish = [=](Floats sums, int64_t row, int64_t col, int64_t count) OPGRAFT_LAMBDA {
    sums *= alpha;
    if constexpr (kPresent<Addend>) sums += beta * addend.load(row, col, count);
    return steps(round_to<Rounded>(sums), row, col, count);
  };
  return Layer<Weight, decltype(finish)>{weight, finish};
}

}  // namespace opgraft
