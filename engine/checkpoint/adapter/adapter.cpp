#include "checkpoint/adapter/adapter.h"

#include <memory>
#include <stdexcept>
#include <string_view>
#include <system_error>

#include "checkpoint/adapter/adapted_tensors.h"
#include "checkpoint/families/family.h"
#include "checkpoint/find_weights.h"
#include "checkpoint/generation_config.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/quantized/quantized_tensors.h"
#include "core/error.h"

namespace warpfuse {
namespace {

constexpr std::string_view kGiveBoth = "give its base as the model, and its folder as the adapter";

bool is_folder(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

bool is_same_folder(const std::filesystem::path& left, const std::filesystem::path& right) {
  std::error_code ignored;
  return std::filesystem::equivalent(left, right, ignored);
}

// Quantised weights lie on their grid, so quantising a sum again would round the adapter away. Many
// methods also scale or reorder the matrices, and no file says which ones did.
[[noreturn]] void refuse_quantized_base(const std::filesystem::path& base, std::string_view kind) {
  fail<ModelError>(base.string(), " is ", kind, ", which an adapter cannot be merged into; give ",
                   "the unquantised model in safetensors, and a precision to quantise the result");
}

}  // namespace

bool is_adapter(const std::filesystem::path& model) {
  return is_folder(model) && is_present(model / kAdapterConfig) &&
         !is_present(model / "model.safetensors") &&
         !is_present(model / "model.safetensors.index.json");
}

void check_adapter(const std::filesystem::path& folder) {
  if (!is_folder(folder) || !is_present(folder / kAdapterConfig)) {
    fail<ModelError>("the adapter \"", folder.string(), "\" is no folder with an ", kAdapterConfig,
                     "; check the path, or fetch the adapter with `warpfuse download`");
  }
  const LoraConfig checked(folder);
}

std::shared_ptr<const Tokenizer> ModelPaths::open_tokenizer() const {
  if (const auto file = find_gguf(base)) return gguf::read_tokenizer(*file);
  const auto has = [&](std::string_view name) { return adapter && is_present(*adapter / name); };
  const std::filesystem::path folder = has("tokenizer.json") ? *adapter : model_folder(base);
  if (!is_present(folder / "tokenizer.json")) return nullptr;
  return std::make_shared<const Tokenizer>(folder / "tokenizer.json",
                                           has("tokenizer_config.json") ? *adapter : folder);
}

ModelPaths find_base(const std::filesystem::path& model,
                     const std::optional<std::string>& adapter) {
  if (adapter) check_adapter(*adapter);
  if (!is_adapter(model)) return {model, adapter};
  if (adapter) {
    fail<std::invalid_argument>("the model ", model.string(),
                                " is an adapter itself, and only one ",
                                "is merged; give its base as the model, or leave adapter unset");
  }
  const Json name = LoraConfig(model)["base_model_name_or_path"];
  const std::filesystem::path base = name.value_or<std::string>("");
  if (!is_folder(base) || is_adapter(base)) {
    name.reject("which is no folder of a model on this machine; ", kGiveBoth);
  }
  return {base, model};
}

Checkpoint open_adapted(const std::filesystem::path& base, const std::filesystem::path& adapter,
                        HeldType held, const std::function<void(const std::string&)>& warn) {
  if (find_gguf(base)) refuse_quantized_base(base, "a GGUF model");
  const std::filesystem::path weights = find_weights(base);
  const std::filesystem::path folder = model_folder(base);
  if (!is_same_folder(folder, adapter)) refuse_adapter(folder);
  const Json config = Json::read(folder / "config.json");
  const Family& family = find_family(config);
  if (!read_schemes(config, folder).empty()) refuse_quantized_base(base, "stored quantised");

  const auto tensors = std::make_shared<AdaptedTensors>(weights, adapter, held);
  ModelSpec spec = read_spec(family, config, tensors);
  tensors->adapt_ends(spec);
  if (const auto part = tensors->adapter().check_all_taken()) {
    warn(concat("the adapter also changes \"", *part, "\", which is left out, since only the text ",
                "model runs"));
  }
  const GenerationDefaults generation =
      read_generation_defaults(is_present(adapter / "generation_config.json") ? adapter : folder,
                               config, spec.dimensions.vocab_size);
  return {.family = std::string(family.model_type),
          .spec = std::move(spec),
          .generation = generation,
          .shed =
              [tensors] {
                tensors->shed();
                tensors->adapter().mapping().shed();
              },
          .check_unchanged =
              [tensors] {
                tensors->check_unchanged();
                tensors->adapter().mapping().check_unchanged();
              }};
}

}  // namespace warpfuse
