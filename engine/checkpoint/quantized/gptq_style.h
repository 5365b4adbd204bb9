// The settings that GPTQ's and AWQ's configs share.
#pragma once

#include <vector>

#include "checkpoint/quantized/scheme.h"

namespace warpfuse {

// The config's own scheme, and one for each override in "dynamic".
std::vector<Scheme> read_gptq_style(const Json& config, const Layout& layout);

}  // namespace warpfuse
