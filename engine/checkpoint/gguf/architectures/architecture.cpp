#include "checkpoint/gguf/architectures/architecture.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/join.h"

namespace warpfuse::gguf {
namespace {

struct Architecture {
  std::string_view name;
  void (*translate)(Translation& model);
};

constexpr std::array kArchitectures = {
    Architecture{"gemma3", translate_gemma3},
    Architecture{"gemma4", translate_gemma4},
    Architecture{"gpt-oss", translate_gpt_oss},
    Architecture{"gpt2", translate_gpt2},
    Architecture{"gptoss", translate_gpt_oss},  // as ollama spells it
    Architecture{"granite", translate_granite},
    Architecture{"granitemoe", translate_granite},
    Architecture{"llama", translate_llama},
    Architecture{"mistral3", translate_mistral3},
    Architecture{"muse-glimmer", translate_muse_glimmer},
    Architecture{"phi3", translate_phi3},
    Architecture{"qwen2", translate_qwen2},
    Architecture{"qwen3", translate_qwen3},
    Architecture{"qwen35", translate_qwen3_5},
    Architecture{"qwen35moe", translate_qwen3_5},
    Architecture{"qwen3moe", translate_qwen3},
    Architecture{"qwen3next", translate_qwen3_next},
    Architecture{"smollm3", translate_smollm3},
};

const Architecture& find_architecture(const File& file) {
  const Value name = file["general.architecture"];
  if (name.text_or("") == "clip") {
    fail<ModelError>(file.name(), " is a vision or audio projector; give the model's own file");
  }
  if (const Value type = file["general.type"]; type.text_or("model") != "model") {
    type.reject("so this is not a whole model; give the model's own file");
  }
  const auto found = std::ranges::find(kArchitectures, name.text(), &Architecture::name);
  if (found == kArchitectures.end()) {
    name.reject("which is not supported; use a model of one of these: ",
                join(kArchitectures, ", ", &Architecture::name));
  }
  return *found;
}

void add_usual_names(Names& names) {
  names.add({{"model.embed_tokens", "token_embd"},
             {"model.norm", "output_norm"},
             {"lm_head", "output"},
             {"input_layernorm", "attn_norm"},
             {"self_attn.q_proj", "attn_q"},
             {"self_attn.k_proj", "attn_k"},
             {"self_attn.v_proj", "attn_v"},
             {"self_attn.o_proj", "attn_output"},
             {"self_attn.q_norm", "attn_q_norm"},
             {"self_attn.k_norm", "attn_k_norm"},
             {"post_attention_layernorm", "ffn_norm"},
             {"mlp.gate_proj", "ffn_gate"},
             {"mlp.up_proj", "ffn_up"},
             {"mlp.down_proj", "ffn_down"},
             {"mlp.gate", "ffn_gate_inp"}});
  names.add_experts("mlp.experts");
}

// A count of heads may be a list, with a 0 for each layer that has none.
int largest_of(const Value& counts) {
  const std::vector<int> all = counts.integers();
  return all.empty() ? counts.integer() : std::ranges::max(all);
}

std::string block(int layer) { return concat("blk.", layer, '.'); }

}  // namespace

Translation::Translation(Tensors& stored) : tensors(stored) {
  const Architecture& architecture = find_architecture(tensors.file());
  architecture_ = architecture.name;
  refuse_other_settings();
  add_usual_names(tensors.names());
  read_sizes();
  read_experts();
  architecture.translate(*this);
  if (family.empty()) family = config["model_type"];
}

Value Translation::operator[](std::string_view key) const {
  return tensors.file()[concat(architecture_, '.', key)];
}

int Translation::heads() const {
  const Value counts = (*this)["attention.head_count"];
  if (largest_of(counts) == 0) counts.reject("but must be above 0", kConvertAgain);
  return largest_of(counts);
}

int Translation::head_size() const {
  return (*this)["attention.key_length"].integer_or(width() / heads());
}

void Translation::refuse_other_settings() const {
  const auto require = [](const Value& setting, double usual) {
    if (setting.number_or(usual) == usual) return;
    setting.reject("which is not supported; use a model that generates text without it");
  };
  for (const char* key : {"pooling_type", "attention.max_alibi_bias", "attention.clamp_kqv",
                          "attn_logit_softcapping"}) {
    require((*this)[key], 0);
  }
  require((*this)["attention.causal"], 1);
  require((*this)["expert_gating_func"], 1);             // softmax
  require(tensors.file()["prism.hadamard.version"], 0);  // its weights are rotated
}

void Translation::read_sizes() {
  const Value blocks = (*this)["block_count"];
  layers = blocks.integer() - (*this)["nextn_predict_layers"].integer_or(0);
  if (layers < 1 || std::cmp_greater(blocks.integer(), tensors.count())) {
    blocks.reject("which does not fit the file's ", tensors.count(), " tensors", kConvertAgain);
  }
  for (int layer = layers; layer < blocks.integer(); ++layer) tensors.drop(block(layer));

  const Value kv_heads = (*this)["attention.head_count_kv"];
  config = {{"vocab_size", tensors.at("token_embd.weight").shape[0]},
            {"hidden_size", width()},
            {"num_hidden_layers", layers},
            {"num_attention_heads", heads()},
            {"num_key_value_heads", kv_heads ? largest_of(kv_heads) : heads()},
            {"head_dim", head_size()},
            {"max_position_embeddings", (*this)["context_length"].integer()},
            {"tie_word_embeddings", !tensors.has("output.weight")},
            {"attention_bias", !in_layers("attn_output.bias").empty()},
            {"mlp_bias", tensors.has("blk.0.ffn_down.bias")}};
  copy("attention.layer_norm_rms_epsilon", "rms_norm_eps");
  // The key is missing or wrong in some files, since llama.cpp has no use for it with experts.
  for (const char* down : {"blk.0.ffn_down_exps.weight", "blk.0.ffn_down.weight"}) {
    if (tensors.has(down)) config["intermediate_size"] = tensors.at(down).shape.back();
  }
}

void Translation::read_experts() {
  if (!has_experts()) return;
  const int units = tensors.at("blk.0.ffn_down_exps.weight").shape.back();
  config["num_local_experts"] = (*this)["expert_count"].integer();
  config["num_experts_per_tok"] = (*this)["expert_used_count"].integer();
  config["moe_intermediate_size"] = units;
  config["norm_topk_prob"] = (*this)["expert_weights_norm"].flag_or(true);
  for (const std::string& layer : in_layers("", "ffn_gate_up_exps.weight")) {
    split(layer + "ffn_gate_up_exps",
          {{layer + "ffn_gate_exps", units}, {layer + "ffn_up_exps", units}});
  }
}

void Translation::copy(std::string_view key, std::string_view config_key) {
  if (const Value value = (*this)[key]) config[config_key] = value.number();
}

void Translation::set_layer_types(const Value& flags, std::string_view marked_type) {
  const std::vector<int> marks = flags.integers();
  if (std::ssize(marks) < layers) {
    flags.reject("but must have an entry for each of the ", layers, " layers", kConvertAgain);
  }
  for (int layer = 0; layer < layers; ++layer) {
    config["layer_types"].push_back(marks[layer] != 0 ? marked_type : "full_attention");
  }
}

std::vector<std::string> Translation::in_layers(std::string_view name,
                                                std::string_view suffix) const {
  std::vector<std::string> found;
  for (int layer = 0; layer < layers; ++layer) {
    std::string own = block(layer).append(name);
    if (tensors.has(concat(own, suffix))) found.push_back(std::move(own));
  }
  return found;
}

void Translation::rename_in_layers(std::string_view from, std::string_view to) {
  for (const std::string& layer : in_layers("", from)) {
    tensors.put(concat(layer, to), tensors.take(concat(layer, from)));
  }
}

void Translation::split(const std::string& joined,
                        const std::vector<std::pair<std::string, int>>& parts) {
  for (const char* suffix : {".weight", ".bias"}) {
    const std::string name = joined + suffix;
    if (!tensors.has(name)) continue;
    int first = 0;
    for (const auto& [part, outputs] : parts) {
      const int left = tensors.at(name).outputs() - first;
      if (outputs < 1 || outputs > left || (&part == &parts.back().first && outputs < left)) {
        tensors.reject(name, "another number of outputs");
      }
      tensors.put(part + suffix, tensors.at(name).slice_outputs(first, outputs));
      first += outputs;
    }
    tensors.take(name);
  }
}

void Translation::gather_outputs(const std::string& name, std::vector<int32_t> order) {
  const Tensor& tensor = tensors.at(name);
  if (tensor.shape[0] != std::ssize(order) || tensor.matrix.rows() != tensor.shape[0]) {
    tensors.reject(name, concat(order.size(), " outputs"));
  }
  tensors.put(name, {tensor.shape, tensor.matrix.gather_rows(std::move(order))});
}

void Translation::change_values(const std::string& name, float (*change)(float)) {
  Tensor tensor = tensors.take(name);
  const auto read = [stored = tensor.matrix, change](int first_row, int count, float* to) {
    stored.slice_rows(first_row, count).read_floats(to);
    std::transform(to, to + static_cast<size_t>(count) * stored.columns(), to, change);
  };
  tensor.matrix =
      Matrix(ComputedRows{tensor.matrix.rows(), tensor.matrix.columns(), DType::kF32, read});
  tensors.put(name, std::move(tensor));
}

void Translation::restore_zero_centered_gains(std::initializer_list<std::string_view> layer_norms,
                                              bool final_norm) {
  const auto less_one = [](float gain) { return gain - 1; };
  if (final_norm) change_values("output_norm.weight", less_one);
  for (const std::string_view norm : layer_norms) {
    for (const std::string& name : in_layers(concat(norm, ".weight")))
      change_values(name, less_one);
  }
}

void Translation::split_attention(int gates) {
  for (const std::string& layer : in_layers("", "attn_output.weight")) {
    if (!tensors.has(layer + "attn_qkv.weight")) continue;
    const int queries = tensors.at(layer + "attn_output.weight").shape.back() * (1 + gates);
    const int keys = (tensors.at(layer + "attn_qkv.weight").outputs() - queries) / 2;
    split(layer + "attn_qkv",
          {{layer + "attn_q", queries}, {layer + "attn_k", keys}, {layer + "attn_v", keys}});
  }
}

}  // namespace warpfuse::gguf
