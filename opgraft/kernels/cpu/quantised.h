// Linear layers with quantised weights. Dense ones are built without all this.
#pragma once

#include "code_rows.h"
#include "codes.h"
#include "linear.h"

namespace opgraft {

// The layer, with a factor on the sums of each token.
template <class Inner, class Scale>
auto by_token(Inner inner, Scale scale) {
  auto finish = [=](Floats sums, int64_t row, int64_t col, int64_t count) OPGRAFT_LAMBDA {
    return inner.finish(sums * scale.load(row, 0, 1)[0], row, col, count);
  };
  return Layer<decltype(inner.weight), decltype(finish)>{inner.weight, finish};
}

template <class Config, class Order, class... Arguments>
Status dot_codes(const Config& config, Order, Arguments... arguments) {
  return run_layers<DotCodes<Config, Order>>(config, arguments...);
}

template <class Config, class... Arguments>
Status add_codes(const Config& config, Arguments... arguments) {
  return run_layers<AddCodes<Config>>(config, arguments...);
}

}  // namespace opgraft
