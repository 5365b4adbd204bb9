// Gemma 4 26B-A4B: experts beside each layer's MLP. Each of the two branches has its own norms.
#include <cmath>

#include "checkpoint/families/gemma.h"
#include "checkpoint/families/mixture.h"

namespace warpfuse {

Mixture read_gemma4_mixture(const GemmaReader& reader, const Module& layer) {
  const int width = reader.width;
  const Module router = layer["router"];
  Mixture mixture = read_router(reader, router["proj"],
                                reader.read_norm(layer["pre_feedforward_layernorm_2"], width),
                                /*has_bias=*/false, "top_k_experts");
  const int count = mixture.rule.experts;
  mixture.router_norm.gain =
      router.scaled(router.gain("scale", width), static_cast<float>(1 / std::sqrt(width)));
  mixture.rule.scales = router.gain("per_expert_scale", count);
  mixture.experts = read_experts(layer.first_of({"experts", "moe.experts"}),
                                 {count, width, read_size(reader.config["moe_intermediate_size"])});
  mixture.shared_norm = reader.read_norm(layer["post_feedforward_layernorm_1"], width);
  mixture.routed_norm = reader.read_norm(layer["post_feedforward_layernorm_2"], width);
  return mixture;
}

}  // namespace warpfuse
