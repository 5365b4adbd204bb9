// A tiny model with one quantised matrix, in each published layout, for tests to bend and break.
#pragma once

#include <cstring>

#include "core/error.h"
#include "core/math.h"
#include "model_folder.h"

namespace warpfuse::quantized_test {

// The matrix under test is layer 0's down_proj. Neither size fills its last word or group.
inline constexpr int kRows = 139;
inline constexpr int kColumns = 165;
inline constexpr int kGroups = 3;  // of 64
inline const std::string kModule = "model.layers.0.mlp.down_proj.";

template <class Element>
std::string bytes_of(const std::vector<Element>& elements) {
  return {reinterpret_cast<const char*>(elements.data()), elements.size() * sizeof(Element)};
}

template <class Element>
TestTensor filled(int64_t rows, int64_t columns, std::string type, Element value) {
  return {{rows, columns}, std::move(type), bytes_of(std::vector(rows * columns, value))};
}

// No byte is an FP8 NaN.
inline TestTensor noise(int64_t rows, int64_t columns, const std::string& type) {
  std::string bytes(rows * columns * (type == "I32" ? 4 : 1), 0);
  for (size_t index = 0; index < bytes.size(); ++index) {
    bytes[index] = static_cast<char>(mix_bits(index) & 0xbf);
  }
  return {{rows, columns}, type, bytes};
}

template <class Element>
void set_element(TestTensor& tensor, size_t index, Element value) {
  std::memcpy(&tensor.bytes[index * sizeof value], &value, sizeof value);
}

inline TestTensor input_groups(bool scattered) {
  std::vector<int32_t> groups(kColumns);
  for (int input = 0; input < kColumns; ++input) {
    groups[input] = (scattered ? input * 7 % kColumns : input) / 64;
  }
  return {{kColumns}, "I32", bytes_of(groups)};
}

inline std::string compressed(std::string_view format, std::string_view weights,
                              std::string_view inputs = "null") {
  return concat(R"("quant_method": "compressed-tensors", "format": ")", format,
                R"(", "config_groups": {"a": {"weights": {)", weights,
                R"(}, "input_activations": )", inputs, "}}");
}

struct Specimen {
  std::string settings;  // the members of quantization_config
  TestTensors tensors;   // within the module
};

inline Specimen gptq(int bits = 4) {
  return {concat(R"("quant_method": "gptq", "group_size": 64, "desc_act": true, "bits": )", bits),
          {{"qweight", noise(ceil_div(kColumns, 32 / bits), kRows, "I32")},
           {"qzeros", noise(kGroups, ceil_div(kRows, 32 / bits), "I32")},
           {"scales", {{kGroups, kRows}, "F16"}},
           {"g_idx", input_groups(true)}}};
}

inline Specimen awq() {
  return {R"("quant_method": "awq", "bits": 4, "group_size": 64)",
          {{"qweight", noise(kColumns, ceil_div(kRows, 8), "I32")},
           {"qzeros", noise(kGroups, ceil_div(kRows, 8), "I32")},
           {"scales", {{kGroups, kRows}, "F16"}}}};
}

inline Specimen packed() {
  return {compressed("pack-quantized",
                     R"("num_bits": 4, "group_size": 64, "symmetric": false, "actorder": "group")"),
          {{"weight_packed", noise(kRows, ceil_div(kColumns, 8), "I32")},
           {"weight_zero_point", noise(ceil_div(kRows, 8), kGroups, "I32")},
           {"weight_scale", {{kRows, kGroups}, "BF16"}},
           {"weight_g_idx", input_groups(true)}}};
}

inline Specimen signed_bytes() {
  return {compressed("int-quantized", R"("strategy": "channel", "symmetric": false)"),
          {{"weight", noise(kRows, kColumns, "I8")},
           {"weight_zero_point", noise(kRows, 1, "I8")},
           {"weight_scale", {{kRows, 1}}}}};
}

inline Specimen fp8() {
  return {R"("quant_method": "fp8", "weight_block_size": [48, 64])",
          {{"weight", noise(kRows, kColumns, "F8_E4M3")}, {"weight_scale_inv", {{3, kGroups}}}}};
}

// `inputs` is the JSON of input_activations.
inline Specimen w8a8(std::string_view inputs) {
  return {compressed("int-quantized", R"("strategy": "channel")", inputs),
          {{"weight", noise(kRows, kColumns, "I8")},
           {"weight_scale", {{kRows, 1}}},
           {"input_scale", filled(1, 1, "F32", 0.25F)}}};
}

inline std::vector<Specimen> specimens() {
  return {gptq(4), gptq(8), awq(), packed(), signed_bytes(), fp8()};
}

// The rest of a Llama of one layer.
inline TestTensors other_tensors() {
  TestTensors tensors;
  const auto add = [&](const std::string& module, std::vector<int64_t> shape) {
    tensors[module + ".weight"] = {std::move(shape), "BF16"};
  };
  add("model.embed_tokens", {11, kRows});
  add("model.norm", {kRows});
  add("lm_head", {11, kRows});
  const std::string layer = "model.layers.0.";
  add(layer + "input_layernorm", {kRows});
  add(layer + "self_attn.q_proj", {16, kRows});
  add(layer + "self_attn.k_proj", {8, kRows});
  add(layer + "self_attn.v_proj", {8, kRows});
  add(layer + "self_attn.o_proj", {kRows, 16});
  add(layer + "post_attention_layernorm", {kRows});
  add(layer + "mlp.gate_proj", {kColumns, kRows});
  add(layer + "mlp.up_proj", {kColumns, kRows});
  return tensors;
}

struct Rows {
  explicit Rows(const Matrix& matrix)
      : codes(static_cast<size_t>(matrix.rows()) * kColumns),
        scales(static_cast<size_t>(matrix.rows()) * matrix.format().groups(kColumns)) {
    matrix.read_codes({codes.data(), scales.data()});
  }

  std::vector<uint8_t> codes;
  std::vector<GroupScale> scales;
};

class Quantized : public ModelFolderTest {
 protected:
  // Lives until the next is opened.
  Matrix open(const Specimen& specimen) {
    TestTensors tensors = others_;
    for (const auto& [name, tensor] : specimen.tensors) tensors[kModule + name] = tensor;
    write("model.safetensors", pack_tensors(tensors));
    declare(specimen.settings);
    spec_ = open_checkpoint(folder_).spec;
    return spec_.layers[0].down.weight;
  }

  std::string read_error(const Specimen& specimen) {
    return error_of([&] { const Rows rows(open(specimen)); });
  }

  std::string config_error(std::string_view settings) const {
    declare(settings);
    return error_of([&] { check_config(folder_ / "config.json"); });
  }

  void declare(std::string_view settings) const {
    configure(concat(R"("num_hidden_layers": 1, "hidden_size": )", kRows,
                     R"(, "intermediate_size": )", kColumns, R"(, "quantization_config": {)",
                     settings, "}"));
  }

  TestTensors others_ = other_tensors();
  ModelSpec spec_;
};

}  // namespace warpfuse::quantized_test
