// A family turns config.json and named tensors into a ModelSpec. A new one is a file in this
// folder, declared here and listed in family.cpp.
#pragma once

#include <memory>
#include <string_view>

#include "checkpoint/config.h"
#include "checkpoint/module.h"
#include "model/drafter_spec.h"

namespace warpfuse {

ModelSpec read_gemma3(const ModelConfig& config, const Module& root);
ModelSpec read_gemma4(const ModelConfig& config, const Module& root);
ModelSpec read_gemma4_unified(const ModelConfig& config, const Module& root);
ModelSpec read_gpt2(const ModelConfig& config, const Module& root);
ModelSpec read_gpt_oss(const ModelConfig& config, const Module& root);
ModelSpec read_granite(const ModelConfig& config, const Module& root);
ModelSpec read_granitemoe(const ModelConfig& config, const Module& root);
ModelSpec read_llama(const ModelConfig& config, const Module& root);
ModelSpec read_ministral3(const ModelConfig& config, const Module& root);
ModelSpec read_mistral(const ModelConfig& config, const Module& root);
ModelSpec read_mistral3(const ModelConfig& config, const Module& root);
ModelSpec read_mixtral(const ModelConfig& config, const Module& root);
ModelSpec read_muse_glimmer(const ModelConfig& config, const Module& root);
ModelSpec read_phi3(const ModelConfig& config, const Module& root);
ModelSpec read_qwen2(const ModelConfig& config, const Module& root);
ModelSpec read_qwen3(const ModelConfig& config, const Module& root);
ModelSpec read_qwen3_5(const ModelConfig& config, const Module& root);
ModelSpec read_qwen3_5_moe(const ModelConfig& config, const Module& root);
ModelSpec read_qwen3_moe(const ModelConfig& config, const Module& root);
ModelSpec read_qwen3_next(const ModelConfig& config, const Module& root);
ModelSpec read_smollm3(const ModelConfig& config, const Module& root);

// Each reads a module "mtp", and leaves out what the head shares with its model.
DrafterSpec read_qwen3_5_mtp(const ModelConfig& config, const Module& mtp);
DrafterSpec read_qwen3_5_moe_mtp(const ModelConfig& config, const Module& mtp);
DrafterSpec read_qwen3_next_mtp(const ModelConfig& config, const Module& mtp);

// Each refuses the settings that its families lack.
void check_gemma3(const ModelConfig& config);
void check_gemma4(const ModelConfig& config);
void check_gpt_oss(const ModelConfig& config);
void check_llama(const ModelConfig& config);
void check_llama_mixture(const ModelConfig& config);
void check_mistral3(const ModelConfig& config);
void check_muse_glimmer(const ModelConfig& config);
void check_qwen3_5(const ModelConfig& config);
void check_qwen3_5_moe(const ModelConfig& config);

// Refuses a layer that has neither full attention nor `other_type`.
void check_layer_types(const ModelConfig& config, std::string_view other_type);
void refuse_per_layer_config(const ModelConfig& config);

struct Family {
  std::string_view model_type;
  ModelSpec (*read)(const ModelConfig& config, const Module& root);
  // Runs before any weights are downloaded or opened.
  void (*check)(const ModelConfig& config) = check_llama;
  bool multimodal = false;  // wraps the text model, which is all that is read
  DrafterSpec (*read_mtp)(const ModelConfig& config, const Module& mtp) = nullptr;
  // Optional. A class in "auto_map" that transformers has since taken over.
  std::string_view adopted_code;
};

// Refuses an unknown model type, and the settings that its family does not implement.
const Family& find_family(const Json& config);

// What `family` reads, with its stored type and its hold on `tensors` filled in.
ModelSpec read_spec(const Family& family, const Json& config,
                    std::shared_ptr<TensorSource> tensors);

}  // namespace warpfuse
