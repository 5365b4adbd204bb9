// A family turns config.json and named tensors into a ModelSpec. A new one is a file in this
// folder, declared here and listed in family.cpp.
#pragma once

#include <memory>
#include <string_view>

#include "checkpoint/module.h"
#include "core/json.h"
#include "model/spec.h"

namespace warpfuse {

ModelSpec read_gpt2(const Json& config, const Module& root);
ModelSpec read_llama(const Json& config, const Module& root);
ModelSpec read_mistral(const Json& config, const Module& root);
ModelSpec read_phi3(const Json& config, const Module& root);
ModelSpec read_qwen2(const Json& config, const Module& root);
ModelSpec read_qwen3(const Json& config, const Module& root);
ModelSpec read_smollm3(const Json& config, const Module& root);

void check_phi3(const Json& config);

struct Family {
  std::string_view model_type;
  ModelSpec (*read)(const Json& config, const Module& root);
  // Optional. Refuses settings of this family before any weights are downloaded or opened.
  void (*check)(const Json& config) = nullptr;
  // Optional. A class in "auto_map" that transformers has since taken over.
  std::string_view adopted_code;
};

// Refuses an unknown model type, and the settings that its family does not implement.
const Family& find_family(const Json& config);

// What `family` reads, with its stored type and its hold on `tensors` filled in.
ModelSpec read_spec(const Family& family, const Json& config,
                    std::shared_ptr<TensorSource> tensors);

}  // namespace warpfuse
