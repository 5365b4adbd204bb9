// The decoder written straight from a ModelSpec, with no plan, packing or pages.
#pragma once

#include <cstdint>
#include <vector>

#include "model/spec.h"

namespace warpfuse::test {

// [tokens, vocab_size]
std::vector<std::vector<double>> float64_logits(const ModelSpec& spec,
                                                const std::vector<int32_t>& tokens);

}  // namespace warpfuse::test
