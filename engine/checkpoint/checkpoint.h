// Opening a Hugging Face checkpoint or a GGUF file, or making a random one of a well-known shape.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "model/drafter_spec.h"

namespace warpfuse {

// As much of a request as decides whether a setting would change its output.
struct Decoding {
  bool samples = false;
  bool stops_at_eos = false;
  int prompt_size = 0;
};

// A way of decoding that the file asks for and warpfuse lacks.
struct UnsupportedSetting {
  std::function<bool(const Decoding&)> changes;
  std::string refusal;
};

// What generation_config.json sets, or config.json where that file is absent. A value is judged
// only when a request would use it, so none keeps a model from loading.
struct GenerationDefaults {
  std::vector<int32_t> eos_tokens;
  std::optional<int32_t> bos_token;
  bool do_sample = false;
  std::optional<float> temperature, top_p, min_p, repetition_penalty;
  std::optional<int> top_k;
  std::set<int32_t> suppressed_tokens;  // banned, unless a request biases them itself
  std::vector<UnsupportedSetting> unsupported;
};

struct Checkpoint {
  std::string family;  // config.json's model_type
  ModelSpec spec;
  GenerationDefaults generation;
  // If set, takes the weights that were read out of the process's memory. Views stay valid.
  std::function<void()> shed;
  // Throws ModelError if a file has changed, so that the weights read from it may be wrong.
  std::function<void()> check_unchanged = [] {};
  // Set if the checkpoint has one. Throws ModelError.
  std::function<DrafterSpec()> read_mtp_head;
  // The one that is to run. `shed` and `check_unchanged` cover its files.
  std::optional<DrafterSpec> drafter;

  // For the tokenizer's own. A fine-tune's config often keeps only its base model's.
  void add_eos_token(int32_t token);
};

// The folder that `model` means: itself, or the parent of a .safetensors file.
std::filesystem::path model_folder(const std::filesystem::path& model);

// Throws ModelError if config.json, with the small files beside it, shows that its model or drafter
// cannot run, as when it is of another family or in another quantised layout.
void check_config(const std::filesystem::path& config_json);

// Maps the weights without reading the matrices. Throws ModelError.
Checkpoint open_checkpoint(const std::filesystem::path& model);

// "gpt2", "llama-3.2-1b", "llama-3.1-8b" and so on.
std::vector<std::string_view> shape_names();

// As much of its config.json as differs from the family's defaults. Throws std::invalid_argument.
std::string_view shape_config(std::string_view shape);

// Seeded weights that are non-zero and differ by layer. Throws std::invalid_argument.
Checkpoint random_checkpoint(std::string_view shape);
// The same from the text of a config.json.
Checkpoint random_checkpoint(std::string_view config_text, DType dtype, bool mxfp4_experts);

}  // namespace warpfuse
