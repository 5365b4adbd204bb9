// A whole GGUF file, or if it starts with a brace, the JSON from which one is written:
// {"keys": {KEY: VALUE}, "tensors": {NAME: [TYPE, SIZE, ...]}}, with the innermost size first.
#include <algorithm>

#include "checkpoint/adapter/adapter.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf/gguf.h"
#include "core/json.h"
#include "core/math.h"
#include "scratch_folder.h"
#include "targets.h"

namespace warpfuse::fuzz {
namespace {

constexpr uint32_t kGgufString = 8, kGgufList = 9, kGgufDouble = 12;
constexpr size_t kGgufAlignment = 32;

template <class Number>
std::string field(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string text_field(const std::string& text) { return field(text.size()) + text; }

uint32_t gguf_type(const Json& value) { return value.is_string() ? kGgufString : kGgufDouble; }

std::string item_field(const Json& item) {
  return item.is_string() ? text_field(item.as<std::string>()) : field(item.as<double>());
}

std::string value_field(const Json& value) {
  if (!value.is_array()) return field(gguf_type(value)) + item_field(value);
  const std::vector<Json> items = value.items();
  std::string bytes = field(kGgufList) + field(items.empty() ? kGgufString : gguf_type(items[0])) +
                      field(items.size());
  for (const Json& item : items) bytes += item_field(item);
  return bytes;
}

// The data is ones in FP32, of which every pair of bytes is a finite scale too.
std::string gguf_bytes(const Json& plan) {
  constexpr double kMostBytes = 1 << 14;  // of a tensor
  std::string bytes =
      "GGUF" + field(uint32_t{3}) + field(plan["tensors"].size()) + field(plan["keys"].size());
  for (const auto& [key, value] : plan["keys"].members()) {
    bytes += text_field(key) + value_field(value);
  }
  size_t offset = 0;
  for (const auto& [name, record] : plan["tensors"].members()) {
    const std::vector<Json> numbers = record.items();
    if (numbers.empty()) continue;
    bytes += text_field(name) + field(static_cast<uint32_t>(numbers.size() - 1));
    double size = numbers[0].as<int>() == 0 ? 4 : 2;
    for (const Json& dimension : std::span(numbers).subspan(1)) {
      bytes += field(dimension.as<int64_t>());
      size = std::clamp(size * dimension.as<double>(), 0.0, kMostBytes);
    }
    bytes += field(numbers[0].as<int>()) + field(offset);
    offset += round_up(static_cast<size_t>(size), kGgufAlignment);
  }
  bytes.resize(round_up(bytes.size(), kGgufAlignment));
  for (size_t word = 0; word < offset / sizeof(float); ++word) bytes += field(1.0F);
  return bytes;
}

// The sanitizers see any read past the mapping, or past what holds the codes.
void read_all(const Matrix& matrix) {
  if (!matrix) return;
  std::vector<float> values(static_cast<size_t>(matrix.rows()) * matrix.columns());
  matrix.read_floats(values.data());
}

void read_weights(const ModelSpec& spec) {
  read_all(spec.token_embedding);
  read_all(spec.head.weight);
  for (const LayerSpec& layer : spec.layers) {
    for (const Projection& each :
         {layer.query, layer.key, layer.value, layer.output, layer.gate, layer.up, layer.down}) {
      read_all(each.weight);
      read_all(each.bias);
    }
    if (layer.input) read_all(layer.input->embedding);
    if (const auto& linear = layer.linear_attention) {
      for (const Projection& each : {linear->channels, linear->z, linear->b, linear->a}) {
        read_all(each.weight);
      }
    }
    if (!layer.mixture) continue;
    for (const auto& [gate, up, down] : layer.mixture->experts) {
      for (const Projection& each : {gate, up, down}) {
        read_all(each.weight);
        read_all(each.bias);
      }
    }
  }
}

void use_tokenizer(const std::filesystem::path& path) {
  require(is_utf8(gguf::read_chat_settings(path)), "a template is UTF-8");
  const std::shared_ptr<const Tokenizer> tokenizer = ModelPaths{path}.open_tokenizer();
  if (!tokenizer) return;
  const std::vector<int32_t> ids = tokenizer->encode("ab <s>  abé\n");
  require(is_utf8(tokenizer->decode(ids)), "decoded text is UTF-8");
}

bool run_gguf(std::string_view input) {
  std::string bytes(input);
  if (input.starts_with('{') && !accepts([&] { bytes = gguf_bytes(Json::parse(input, "")); })) {
    return false;
  }
  const std::filesystem::path path = write_scratch("model.gguf", bytes);
  const bool has_model = accepts([&] { read_weights(open_checkpoint(path).spec); });
  return accepts([&] { use_tokenizer(path); }) && has_model;
}

// One layer of `width`, with one head of that size. In the keys, @ is the architecture. In the
// tensors, # is the width and $ the type of the matrices.
std::string gguf_seed(std::string_view architecture, int width, int type, std::string_view keys,
                      std::string_view tensors) {
  const std::string pattern =
      concat(R"({"keys":{"general.architecture":"@","@.block_count":1,"@.context_length":8,)",
             R"("@.embedding_length":#,"@.attention.head_count":1,"@.rope.freq_base":100)", keys,
             R"(},"tensors":{"token_embd.weight":[$,#,8],"output_norm.weight":[0,#],)",
             R"("blk.0.attn_norm.weight":[0,#])", tensors, "}}");
  std::string seed;
  for (const char each : pattern) {
    const std::string number = std::to_string(each == '#' ? width : type);
    seed += each == '@' ? architecture : each == '#' || each == '$' ? number : std::string(1, each);
  }
  return seed;
}

std::string layer_tensors(std::initializer_list<std::string_view> names, std::string_view record) {
  std::string list;
  for (const std::string_view name : names) list += concat(R"(,"blk.0.)", name, R"(":)", record);
  return list;
}

std::vector<std::string> gguf_seeds() {
  const auto vectors = [](std::initializer_list<std::string_view> names) {
    return layer_tensors(names, "[0,#]");
  };
  const std::string attention = layer_tensors(
      {"attn_q.weight", "attn_k.weight", "attn_v.weight", "attn_output.weight"}, "[$,#,#]");
  const std::string mlp =
      layer_tensors({"ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"}, "[$,#,#]");
  const std::string norm = vectors({"ffn_norm.weight"});
  const std::string router = layer_tensors({"ffn_gate_inp.weight"}, "[0,#,2]");
  const std::string experts =
      router + layer_tensors({"ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"},
                             "[$,#,#,2]");
  const std::string mixture = R"(,"@.expert_count":2,"@.expert_used_count":1)";
  const std::string yarn = R"(,"@.rope.scaling.type":"yarn","@.rope.scaling.factor":2,)"
                           R"("@.rope.scaling.original_context_length":4)";
  const std::string gemma = attention + mlp + norm +
                            vectors({"attn_q_norm.weight", "attn_k_norm.weight",
                                     "post_attention_norm.weight", "post_ffw_norm.weight"});
  const std::string delta_keys = R"(,"@.ssm.group_count":2,"@.ssm.time_step_rank":4,)"
                                 R"("@.ssm.state_size":8,"@.attention.recurrent_layers":[1],)"
                                 R"("@.rope.dimension_count":8,"@.ssm.inner_size":)";
  const std::string delta =
      vectors({"post_attention_norm.weight"}) + layer_tensors({"ssm_a", "ssm_dt.bias"}, "[0,4]");
  const std::string pieces =
      R"(,"tokenizer.ggml.model":"llama","tokenizer.ggml.token_type":[2,3,3,1,1,1,4,6],)"
      R"("tokenizer.ggml.tokens":["<unk>","<s>","</s>","a","b","ab","  ","<0x0A>"],)"
      R"("tokenizer.ggml.scores":[0,0,0,-1,-2,-3,-4,0],"tokenizer.chat_template":"{{ a }}")";
  const std::string merges =
      R"(,"tokenizer.ggml.model":"gpt2","tokenizer.ggml.pre":"llama-bpe","general.sampling.temp":1,)"
      R"("tokenizer.ggml.tokens":["a","b","ab","<|eot_id|>"],"tokenizer.ggml.merges":["a b"],)"
      R"("tokenizer.ggml.token_type":[1,1,1,3],"tokenizer.ggml.bos_token_id":3)";

  std::vector<std::string> seeds = {
      gguf_seed("llama", 2, 0, pieces, attention + mlp + norm + R"(,"rope_freqs.weight":[0,1])"),
      gguf_seed("granitemoe", 32, 2, mixture + merges, attention + experts + norm),
      gguf_seed("mistral3", 32, 8, yarn + R"(,"@.attention.temperature_scale":0.1)",
                layer_tensors({"attn_qkv.weight"}, "[$,#,96]") +
                    layer_tensors({"attn_output.weight"}, "[$,#,#]") + mlp + norm),
      gguf_seed("gemma3", 32, 6, R"(,"@.attention.sliding_window":4)", gemma),
      gguf_seed("gemma4", 2, 0,
                R"(,"@.attention.sliding_window_pattern":[0],"@.attention.head_count_kv":[1],)"
                R"("@.embedding_length_per_layer_input":0,"@.attention.shared_kv_layers":0)",
                gemma + R"(,"rope_freqs.weight":[0,1],"blk.0.layer_output_scale.weight":[0,1])"),
      gguf_seed("muse-glimmer", 32, 2, R"(,"@.attention.sliding_window":4,"@.logit_scale":0.5)",
                gemma + layer_tensors({"attn_gate.weight"}, "[$,#,#]")),
      gguf_seed("gpt-oss", 32, 39, mixture + yarn,
                attention + experts + vectors({"post_attention_norm.weight"}) +
                    layer_tensors({"ffn_gate_exps.bias", "ffn_up_exps.bias", "ffn_down_exps.bias"},
                                  "[0,#,2]") +
                    R"(,"blk.0.ffn_gate_inp.bias":[0,2],"blk.0.attn_sinks.weight":[0,1])"),
      gguf_seed("qwen35", 32, 3, delta_keys + "128",
                delta + mlp +
                    R"(,"blk.0.attn_qkv_gate.weight":[$,#,288],"blk.0.ssm_norm.weight":[0,32],)"
                    R"("blk.0.ssm_beta_alpha.weight":[$,#,8],"blk.0.ssm_out.weight":[$,128,#],)"
                    R"("blk.0.ssm_conv1d.weight":[0,4,160])"),
      gguf_seed("qwen3next", 32, 20, mixture + delta_keys + "32",
                delta + router + vectors({"ffn_gate_inp_shexp.weight"}) +
                    layer_tensors({"ffn_gate_shexp.weight", "ffn_up_shexp.weight",
                                   "ffn_down_shexp.weight", "ssm_out.weight"},
                                  "[$,#,#]") +
                    R"(,"blk.0.ssm_in.weight":[$,#,96],"blk.0.ssm_ba.weight":[$,#,8],)"
                    R"("blk.0.ffn_gate_up_exps.weight":[$,#,64,2],"blk.0.ssm_norm.weight":[0,8],)"
                    R"("blk.0.ffn_down_exps.weight":[$,#,#,2],"blk.0.ssm_conv1d.weight":[0,4,64])"),
  };
  for (const int type : {7, 10, 11, 12, 13, 14, 23}) {
    seeds.push_back(gguf_seed("phi3", 256, type, R"(,"@.attention.key_length":2)",
                              norm + R"(,"blk.0.attn_qkv.weight":[$,#,6],)"
                                     R"("blk.0.attn_output.weight":[1,2,#],)"
                                     R"("blk.0.ffn_up.weight":[$,#,2],)"
                                     R"("blk.0.ffn_down.weight":[30,1,#])"));
  }
  seeds.push_back(gguf_bytes(Json::parse(seeds.front(), "")));
  return seeds;
}

}  // namespace

const Target kGgufTarget{"gguf", run_gguf, gguf_seeds};

}  // namespace warpfuse::fuzz
