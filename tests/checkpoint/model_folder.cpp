#include "model_folder.h"

#include <cstdlib>
#include <fstream>
#include <stdexcept>

#include "core/error.h"

namespace warpfuse {
namespace {

template <class Value>
std::string bytes_of(Value value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string encode(std::string_view dtype, float value) {
  if (dtype == "F32") return bytes_of(value);
  if (dtype == "F16") return bytes_of(float_to_f16(value));
  if (dtype == "BF16") return bytes_of(float_to_bf16(value));
  return bytes_of(static_cast<uint8_t>(static_cast<int>(value)));
}

}  // namespace

std::string pack_file(std::string_view header, std::string_view data) {
  return concat(bytes_of(uint64_t{header.size()}), header, data);
}

std::string pack_tensors(const TestTensors& tensors) {
  std::string header = R"({"__metadata__": {"format": "pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    std::string shape;
    int64_t count = 1;
    for (const int64_t size : tensor.shape) {
      shape += concat(shape.empty() ? "" : ",", size);
      count *= size;
    }
    const size_t begin = data.size();
    data += tensor.bytes;
    for (int64_t index = 0; tensor.bytes.empty() && index < count; ++index) {
      data += encode(tensor.dtype, static_cast<float>(index));
    }
    header += concat(",\"", name, R"(": {"dtype": ")", tensor.dtype, R"(", "shape": [)", shape,
                     R"(], "data_offsets": [)", begin, ",", data.size(), "]}");
  }
  return pack_file(header + "}", data);
}

TestTensors llama_tensors() {
  TestTensors tensors = {{"model.embed_tokens.weight", {{11, 8}}},
                         {"model.norm.weight", {{8}}},
                         {"lm_head.weight", {{11, 8}}}};
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    const auto add_linear = [&](const char* name, int64_t outputs, int64_t inputs) {
      tensors[layer + name + ".weight"] = {{outputs, inputs}};
      tensors[layer + name + ".bias"] = {{outputs}};
    };
    add_linear("self_attn.q_proj", 16, 8);
    add_linear("self_attn.k_proj", 8, 8);
    add_linear("self_attn.v_proj", 8, 8);
    add_linear("self_attn.o_proj", 8, 16);
    add_linear("mlp.gate_proj", 5, 8);
    add_linear("mlp.up_proj", 5, 8);
    add_linear("mlp.down_proj", 8, 5);
    tensors[layer + "self_attn.q_norm.weight"] = {{4}};
    tensors[layer + "self_attn.k_norm.weight"] = {{4}};
    tensors[layer + "input_layernorm.weight"] = {{8}};
    tensors[layer + "post_attention_layernorm.weight"] = {{8}};
  }
  return tensors;
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

ModelFolderTest::ModelFolderTest() {
  std::string pattern = testing::TempDir() + "warpfuse-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
  folder_ = pattern;
  configure("");
  write("model.safetensors", pack_tensors(llama_tensors()));
}

ModelFolderTest::~ModelFolderTest() { std::filesystem::remove_all(folder_); }

// Replaces the file, so that an earlier mapping of it stays whole.
std::filesystem::path ModelFolderTest::write(std::string_view name, std::string_view bytes) const {
  remove(name);
  std::ofstream(folder_ / name, std::ios::binary) << bytes;
  return folder_ / name;
}

// Of two members with one key, the later counts, as in Python.
void ModelFolderTest::configure(std::string_view settings) const {
  constexpr std::string_view kLlama = R"(
      "model_type": "llama", "vocab_size": 11, "hidden_size": 8, "intermediate_size": 5,
      "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4)";
  write("config.json", concat("{", kLlama, settings.empty() ? "" : ", ", settings, "}"));
}

Checkpoint ModelFolderTest::open_with(std::string_view settings) const {
  configure(settings);
  return open_checkpoint(folder_);
}

std::string ModelFolderTest::open_error() const {
  try {
    open_checkpoint(folder_);
  } catch (const ModelError& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace warpfuse
