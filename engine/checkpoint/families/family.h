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
ModelSpec read_qwen2(const Json& config, const Module& root);
ModelSpec read_qwen3(const Json& config, const Module& root);

struct Family {
  std::string_view model_type;
  ModelSpec (*read)(const Json& config, const Module& root);
};

// Refuses an unknown model type, and the settings that no family implements.
const Family& find_family(const Json& config);

// What `family` reads, with its stored type and its hold on `tensors` filled in.
ModelSpec read_spec(const Family& family, const Json& config,
                    std::shared_ptr<TensorSource> tensors);

}  // namespace warpfuse
