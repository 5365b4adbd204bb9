// Qwen3.5's decoder, for the families that describe themselves by how they differ from it.
#pragma once

#include "checkpoint/families/llama.h"

namespace warpfuse {

// Gives the four projections of a "linear_attn" module, and leaves the rule empty.
using DeltaInputReader = LinearAttention (*)(const Module& module, DeltaShape shape, int width);

LinearAttention read_separate_delta_inputs(const Module& module, DeltaShape shape, int width);

ModelSpec read_qwen3_5_variant(const ModelConfig& config, const Module& root,
                               decltype(LlamaVariant::add_mixture) add_mixture,
                               DeltaInputReader read_delta_inputs);

DrafterSpec read_qwen3_5_variant_mtp(const ModelConfig& config, const Module& mtp,
                                     decltype(LlamaVariant::add_mixture) add_mixture);

}  // namespace warpfuse
