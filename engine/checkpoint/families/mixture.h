// What the families with experts share.
#pragma once

#include <string_view>
#include <vector>

#include "checkpoint/families/llama.h"

namespace warpfuse {

// Refuses more experts, or more chosen ones, than the back ends take.
void check_expert_counts(const ModelConfig& config);

// All but the experts of a mixture that reads the residual stream through `norm`.
Mixture read_router(const LlamaReader& reader, const Module& router, const Norm& norm,
                    bool has_bias = false, std::string_view chosen_key = "num_experts_per_tok");

struct ExpertShape {
  int count = 0;
  int width = 0;  // the model's
  int hidden_units = 0;
};

// From a module for each expert, or else from the stacks "gate_up_proj" and "down_proj".
std::vector<Expert> read_experts(const Module& experts, ExpertShape shape);
std::vector<Expert> read_separate_experts(const Module& experts, ExpertShape shape, bool has_bias);
// Each matrix of the first stack has the gate's rows, then up's.
std::vector<Expert> read_stacked_experts(const Module& parent, std::string_view gate_up,
                                         std::string_view down, ExpertShape shape);

// Each is a LlamaVariant::add_mixture.
void add_qwen_mixture(LayerSpec& layer, const LlamaReader& reader, int index);
void add_qwen_mixture_and_shared_expert(LayerSpec& layer, const LlamaReader& reader, int index);

}  // namespace warpfuse
