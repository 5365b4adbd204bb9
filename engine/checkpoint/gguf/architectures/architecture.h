// An architecture turns a GGUF file's keys into the config.json of a family, and undoes what
// llama.cpp's converter did to the tensors. A new one is a file in this folder, declared here and
// listed in architecture.cpp.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/tensors.h"

namespace warpfuse::gguf {

class Translation {
 public:
  // Finds the architecture and applies it. Throws ModelError.
  explicit Translation(Tensors& stored);

  // Of the key under the architecture's name, such as "block_count" for "llama.block_count".
  Value operator[](std::string_view key) const;
  int width() const { return (*this)["embedding_length"].integer(); }
  int heads() const;
  int head_size() const;
  bool has_experts() const { return (*this)["expert_count"].integer_or(0) > 0; }

  // Copies a number to the config, if the file has it.
  void copy(std::string_view key, std::string_view config_key);
  // Sets "layer_types" from a flag for each layer, which marks those that are not full attention.
  void set_layer_types(const Value& flags, std::string_view marked_type);

  // The tensor or module `name` of each layer that has a tensor `name` + `suffix`.
  std::vector<std::string> in_layers(std::string_view name, std::string_view suffix = "") const;
  void rename_in_layers(std::string_view from, std::string_view to);
  // Replaces the weight and any bias of the module `joined` by those of consecutive parts.
  void split(const std::string& joined, const std::vector<std::pair<std::string, int>>& parts);
  // Output i becomes what output order[i] was.
  void gather_outputs(const std::string& name, std::vector<int32_t> order);
  void change_values(const std::string& name, float (*change)(float));

  // The converter adds 1 to the gains of a family that adds 1 to its own.
  void restore_zero_centered_gains(std::initializer_list<std::string_view> layer_norms,
                                   bool final_norm = true);
  // Splits what the converter's --fuse-qkv joined. A query has `gates` rows for each of its own.
  void split_attention(int gates = 0);

  Tensors& tensors;
  nlohmann::json config;
  std::string family;  // as `info` reports it, if not as the config's "model_type"
  int layers = 0;
  // Optional: what divides each frequency of the model's one RoPE, which no config can say.
  std::vector<float> rope_divisors;

 private:
  void read_sizes();
  void read_experts();
  void refuse_other_settings() const;

  std::string architecture_;
};

// "rope_parameters" for a head of `head_size`, with the file's scaling. It takes LongRoPE's
// tensors.
nlohmann::json read_rope_parameters(Translation& model, int head_size, double default_theta = 1e4);
// A "partial_rotary_factor" that gives `part` of `whole` when the product is rounded down.
double share_of(int part, int whole);

// What the architectures share whose queries and keys the converter interleaves.
void translate_as_llama(Translation& model, std::string_view model_type);

void translate_gemma3(Translation& model);
void translate_gemma4(Translation& model);
void translate_gpt2(Translation& model);
void translate_gpt_oss(Translation& model);
void translate_granite(Translation& model);
void translate_llama(Translation& model);
void translate_mistral3(Translation& model);
void translate_muse_glimmer(Translation& model);
void translate_phi3(Translation& model);
void translate_qwen2(Translation& model);
void translate_qwen3(Translation& model);
void translate_qwen3_5(Translation& model);
void translate_qwen3_next(Translation& model);
void translate_smollm3(Translation& model);

}  // namespace warpfuse::gguf
