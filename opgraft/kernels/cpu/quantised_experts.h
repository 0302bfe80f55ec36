// Routed experts with quantised weights. Dense ones are built without all this.
#pragma once

#include "quantised.h"
#include "routed_experts.h"

namespace opgraft {

template <class Config, class First, class Down, class... Arguments>
Status experts_dot_codes(const Config& config, First, Down, Arguments... arguments) {
  return run_experts<DotCodes<Config, First>, DotCodes<Config, Down>>(config, arguments...);
}

template <class Config, class... Arguments>
Status experts_add_codes(const Config& config, Arguments... arguments) {
  return run_experts<AddCodes<Config>, AddCodes<Config>>(config, arguments...);
}

}  // namespace opgraft
