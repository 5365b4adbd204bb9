// Rotary position embeddings from config.json.
#pragma once

#include <optional>

#include "checkpoint/config.h"
#include "model/spec.h"

namespace warpfuse {

// Settings that only some families apply. The others refuse them.
struct RopeVariant {
  bool partial = false;         // "partial_rotary_factor" shortens the span
  bool sections = false;        // "mrope_section" deals pairs to positions that are equal for text
  bool scales_queries = false;  // "llama_4_scaling_beta"
  bool only_longrope = false;   // which Phi-3's older configs call "su" or "yarn"
};

struct RopeReading {
  Rope rope;
  int max_positions = 0;  // the config's own, more with YaRN, or fewer with LongRoPE's short table
  std::optional<LongRope> long_rope;
};

// Takes transformers 4's "rope_theta" and "rope_scaling", transformers 5's "rope_parameters", or
// both. A key in either block that would not be applied is a ModelError.
RopeReading read_rope(const ModelConfig& config, int head_size, const RopeVariant& variant);

// The same where full and windowed layers each have their own. In transformers 4's form, windowed
// layers take "rope_local_base_freq" and no scaling.
RopeReading read_layer_rope(const ModelConfig& config, int head_size, bool full);

}  // namespace warpfuse
