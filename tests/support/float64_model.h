// The decoder written straight from a ModelSpec, with no plan, packing or pages.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "model/spec.h"

namespace warpfuse::test {

struct Float64Result {
  std::vector<std::vector<double>> logits;  // [tokens, vocab_size]
  // The least by which a chosen expert's logit exceeded that of one that was not chosen.
  double routing_margin = std::numeric_limits<double>::infinity();
};

Float64Result run_in_float64(const ModelSpec& spec, const std::vector<int32_t>& tokens);

}  // namespace warpfuse::test
