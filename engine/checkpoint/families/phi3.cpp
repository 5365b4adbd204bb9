// Phi-3 to Phi-4: Llama with fused projections, LongRoPE, and one window for all layers.
#include "checkpoint/families/llama.h"

namespace warpfuse {
namespace {

constexpr std::string_view kPhi3Defaults = R"({
  "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
  "rms_norm_eps": 1e-5})";

}  // namespace

ModelSpec read_phi3(const ModelConfig& config, const Module& root) {
  ModelSpec spec = read_llama_variant(config, root,
                                      {.defaults = kPhi3Defaults,
                                       .fused_query_key_value = "qkv_proj",
                                       .fused_gate_up = "gate_up_proj",
                                       .rope = {.partial = true, .only_longrope = true}});
  apply_window_to_all(spec.layers, config);
  return spec;
}

}  // namespace warpfuse
