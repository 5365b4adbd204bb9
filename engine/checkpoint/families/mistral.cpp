// Mistral: Llama with a sliding window.
#include "checkpoint/config.h"
#include "checkpoint/families/llama.h"

namespace warpfuse {

ModelSpec read_mistral(const Json& config, const Module& root) {
  ModelSpec spec = read_llama_variant(config, root, {.default_max_positions = 131072});
  apply_sliding_window(spec.layers, config, /*first_sliding_layer=*/0);
  return spec;
}

}  // namespace warpfuse
