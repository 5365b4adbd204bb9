// Activation order, which scatters the groups of a matrix over its inputs.
#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/quantized/stored_module.h"

namespace warpfuse {

// The inputs, sorted by their group. Empty where they are sorted already. Throws ModelError.
std::vector<int32_t> read_input_order(const StoredModule& module);

}  // namespace warpfuse
