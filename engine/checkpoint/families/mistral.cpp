// Mistral: Llama with a sliding window.
#include "checkpoint/families/llama.h"

namespace warpfuse {

ModelSpec read_mistral(const ModelConfig& config, const Module& root) {
  ModelSpec spec =
      read_llama_variant(config, root, {.defaults = R"({"max_position_embeddings": 131072})"});
  apply_sliding_window(spec.layers, config, /*first_sliding_layer=*/0);
  return spec;
}

}  // namespace warpfuse
