// Rotary position embeddings from config.json: default, linear, llama3 and yarn.
#pragma once

#include "core/json.h"
#include "model/spec.h"

namespace warpfuse {

struct RopeReading {
  Rope rope;
  int max_positions = 0;  // the config's own, or more where YaRN stretches it
};

// Takes transformers 4's "rope_theta" and "rope_scaling", transformers 5's "rope_parameters", or
// both. A key in either block that would not be applied is a ModelError.
RopeReading read_rope(const Json& config, int head_size, int max_positions, double default_theta);

}  // namespace warpfuse
