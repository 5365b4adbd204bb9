#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <memory>
#include <system_error>

#include "checkpoint/drafters/drafters.h"
#include "checkpoint/families/family.h"
#include "checkpoint/find_weights.h"
#include "checkpoint/generation_config.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/quantized/quantized_tensors.h"

namespace warpfuse {

void Checkpoint::add_eos_token(int32_t token) {
  if (token < spec.dimensions.vocab_size && std::ranges::count(generation.eos_tokens, token) == 0) {
    generation.eos_tokens.push_back(token);
  }
}

// Links stay unresolved: in the hub's cache they lead away from the config.
std::filesystem::path model_folder(const std::filesystem::path& model) {
  std::error_code ignored;
  if (model.extension() != ".safetensors" || std::filesystem::is_directory(model, ignored)) {
    return model;
  }
  return model.has_parent_path() ? model.parent_path() : ".";
}

void check_config(const std::filesystem::path& config_json) {
  const Json config = Json::read(config_json);
  is_drafter(config) ? check_drafter(config) : void(find_family(config));
  read_schemes(config, config_json.parent_path());
}

Checkpoint open_checkpoint(const std::filesystem::path& model) {
  if (const auto file = find_gguf(model)) return gguf::open_model(*file);
  const std::filesystem::path weights = find_weights(model);
  const std::filesystem::path folder = model_folder(model);
  refuse_adapter(folder);
  const Json config = Json::read(folder / "config.json");
  if (is_drafter(config)) {
    fail<ModelError>(folder.string(), " only drafts for another model; give that as the model, ",
                     "and this as draft_model");
  }
  const Family& family = find_family(config);

  const auto tensors = std::make_shared<QuantizedTensors>(weights, read_schemes(config, folder));
  Checkpoint checkpoint{.family = std::string(family.model_type),
                        .spec = read_spec(family, config, tensors),
                        .shed = [tensors] { tensors->shed(); },
                        .check_unchanged = [tensors] { tensors->check_unchanged(); }};
  checkpoint.generation =
      read_generation_defaults(folder, config, checkpoint.spec.dimensions.vocab_size);
  if (tensors->has_module("mtp")) offer_mtp_head(family, config, *tensors, checkpoint);
  return checkpoint;
}

}  // namespace warpfuse
