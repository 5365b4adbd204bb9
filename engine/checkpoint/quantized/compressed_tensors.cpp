// The config of compressed-tensors, which has a scheme in each of its groups.
#include "checkpoint/quantized/row_major.h"

namespace warpfuse {
namespace {

void refuse_other_compression(const Json& config) {
  // In the dense format, sparse weights are stored like any others.
  const Json sparsity = config["sparsity_config"];
  if (!sparsity.members().empty() && read_name(sparsity["format"], "") != "dense") {
    sparsity["format"].reject("which is not supported; use a model that is stored dense");
  }
  if (!config["transform_config"].members().empty()) {
    config["transform_config"].reject("which is not supported; use a model without transforms");
  }
}

bool read_is_packed(const Json& format) {
  const std::string name = read_name(format, "");
  if (name == "pack-quantized") return true;
  if (name == "int-quantized" || name == "float-quantized" || name == "naive-quantized") {
    return false;
  }
  format.reject("which is not supported; use a model that is pack-quantized, int-quantized, ",
                "float-quantized, naive-quantized or nvfp4-pack-quantized");
}

QuantType read_quant_type(const Json& weights, bool packed) {
  const Json bits = weights["num_bits"];
  const std::string type = read_name(weights["type"], "int");
  if (type != "int" && (type != "float" || packed)) {
    weights["type"].reject("which is not supported; use a model with integer or plain FP8 weights");
  }
  if (packed) return bits ? read_integer_type(bits) : QuantType::kInt8;
  if (bits.value_or(8) != 8) {
    bits.reject("which is not supported; use a model with 8 bits, or with 4 and pack-quantized");
  }
  return type == "int" ? QuantType::kInt8 : QuantType::kFp8;
}

void read_strategy(const Json& weights, Scheme& scheme) {
  const Json group_size = weights["group_size"];
  const std::string strategy = read_name(weights["strategy"], group_size ? "group" : "tensor");
  if (strategy == "group") {
    if (!group_size) group_size.reject("but must be a number; correct the file");
    scheme.group_size = read_group_size(group_size, kWhole);
  } else if (strategy == "block") {
    read_block(weights["block_structure"], scheme);
  } else if (strategy == "tensor") {
    scheme.block_rows = kWhole;
  } else if (strategy != "channel") {
    weights["strategy"].reject(
        "which is not supported; use a model with scales by tensor, channel, group or block");
  }
}

// "weight" and "static" order the calibration alone, and leave the groups in place.
bool scatters_groups(const Json& actorder) {
  if (!actorder.is_string()) return actorder.value_or(false);
  const std::string name = read_name(actorder, "");
  return name == "group" || name == "dynamic";
}

// It may be "local", too.
bool is_dynamic(const Json& arguments) {
  return arguments["dynamic"].is_string() || arguments["dynamic"].value_or(false);
}

Scheme read_layout(const Json& weights, const Json& format) {
  if (read_name(format, "") == "nvfp4-pack-quantized") return read_packed_nvfp4(weights);
  const bool packed = read_is_packed(format);
  const QuantType quant_type = read_quant_type(weights, packed);
  const Layout& unpacked = quant_type == QuantType::kFp8 ? kFp8Bytes : kSignedBytes;
  Scheme scheme{.layout = packed ? &kPackedIntegers : &unpacked,
                .type = quant_type,
                .group_setting = weights["group_size"]};
  read_strategy(weights, scheme);
  return scheme;
}

Scheme read_scheme(const Json& weights, const Json& format) {
  Scheme scheme = read_layout(weights, format);
  scheme.needs_zeros = !weights["symmetric"].value_or(true);
  scheme.needs_groups = scatters_groups(weights["actorder"]);
  if (scheme.needs_zeros && traits_of(scheme.type).kind != CodeKind::kInteger) {
    weights["symmetric"].reject("which is not supported; use a model with symmetric FP8 or NVFP4");
  }
  if (scheme.needs_groups && scheme.layout->groups.empty()) {
    weights["actorder"].reject("which is not supported in NVFP4; use a model without it");
  }
  if (is_dynamic(weights)) {
    weights["dynamic"].reject(
        "which is not supported; use a model that stores its weights' scales");
  }
  return scheme;
}

// Activations of another width or type than the weights' codes stay as they are.
InputScales read_input_scales(const Json& activations, QuantType quant_type) {
  if (!activations || activations["num_bits"].value_or(8) != 8 || bits_of(quant_type) != 8 ||
      read_name(activations["type"], "int") != (quant_type == QuantType::kFp8 ? "float" : "int")) {
    return InputScales::kNone;
  }
  const std::string strategy = read_name(activations["strategy"], "tensor");
  if (strategy == "tensor" && !is_dynamic(activations)) return InputScales::kStatic;
  // Scales for each token are finer than a dynamic one for the tensor, and keep rows independent.
  const bool whole_rows = strategy == "tensor" || strategy == "token";
  return whole_rows && activations["symmetric"].value_or(true) ? InputScales::kDynamic
                                                               : InputScales::kNone;
}

}  // namespace

std::vector<Scheme> read_compressed_tensors(const Json& config) {
  refuse_other_compression(config);
  std::vector<Scheme> schemes;
  for (const auto& [name, group] : config["config_groups"].members()) {
    if (group.is_array()) {
      group.reject("but a preset's name is not supported in place of its settings; save the model ",
                   "again with compressed-tensors, which writes them out");
    }
    if (!group["weights"]) continue;  // it quantises only activations
    const Json format = group["format"] ? group["format"] : config["format"];
    Scheme& scheme = schemes.emplace_back(read_scheme(group["weights"], format));
    scheme.inputs = read_input_scales(group["input_activations"], scheme.type);
  }
  return schemes;
}

}  // namespace warpfuse
