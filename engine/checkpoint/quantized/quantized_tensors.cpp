#include "checkpoint/quantized/quantized_tensors.h"

#include <algorithm>
#include <array>

#include "core/join.h"
#include "core/mapped_file.h"

namespace warpfuse {
namespace {

struct Method {
  std::string_view name;
  std::vector<Scheme> (*read)(const Json& config);
};

constexpr std::array kMethods = {
    Method{"awq", read_awq},           Method{"compressed-tensors", read_compressed_tensors},
    Method{"fp8", read_fp8},           Method{"gptq", read_gptq},
    Method{"modelopt", read_modelopt}, Method{"mxfp4", read_mxfp4},
};

// A config may repeat its settings for every layer.
std::vector<Scheme> distinct_schemes(const std::vector<Scheme>& schemes, const Json& settings) {
  std::vector<Scheme> distinct;
  for (const Scheme& scheme : schemes) {
    const auto is_same = [&](const Scheme& other) { return scheme.same_as(other); };
    if (std::ranges::any_of(distinct, is_same)) continue;
    if (distinct.size() == kMaxSchemes) {
      settings.reject("which quantises layers in more than ", kMaxSchemes,
                      " ways; use a model with fewer");
    }
    distinct.push_back(scheme);
  }
  return distinct;
}

std::vector<Scheme> read_method(const Json& settings, std::string_view fallback) {
  const std::string name = read_name(settings["quant_method"], fallback);
  for (const Method& method : kMethods) {
    if (method.name == name) return distinct_schemes(method.read(settings), settings);
  }
  settings["quant_method"].reject("which is not supported; use the unquantised model, or one of ",
                                  "these methods: ", join(kMethods, ", ", &Method::name));
}

std::vector<Scheme> find_schemes(const Json& config, const std::filesystem::path& folder) {
  if (config["quantization"]) {
    config["quantization"].reject("but MLX's layout is not supported; use the unquantised model");
  }
  // Early versions of compressed-tensors wrote the second key.
  if (const Json settings = setting(config, {"quantization_config", "compression_config"})) {
    return read_method(settings, settings["quant_algo"] ? "modelopt" : "");
  }
  if (const Json settings = config["text_config"]["quantization_config"]) {
    return read_method(settings, "");
  }
  if (const auto auto_gptq = folder / "quantize_config.json"; is_present(auto_gptq)) {
    return read_method(Json::read(auto_gptq), "gptq");
  }
  const Json modelopt = Json::read_optional(folder / "hf_quant_config.json");
  return distinct_schemes(read_modelopt(modelopt), modelopt);
}

// Of two schemes that give a module as many scales.
bool same_blocks(const StoredModule& left, const StoredModule& right) {
  return (left.scheme.block_rows == right.scheme.block_rows || left.blocks() == 1) &&
         (left.scheme.group_size == right.scheme.group_size || left.groups() == 1);
}

}  // namespace

std::vector<Scheme> read_schemes(const Json& config, const std::filesystem::path& folder) {
  std::vector<Scheme> schemes = find_schemes(config, folder);
  // Most matrices have rows of the model's width, so that shows which groups cannot work.
  const Json text = config["text_config"] ? config["text_config"] : config;
  for (const Scheme& scheme : schemes) {
    scheme.format(setting(text, {"hidden_size", "n_embd"}).value_or(kWhole));
  }
  return schemes;
}

bool QuantizedTensors::is_quantized(const std::string& module, StackIndex stack) const {
  return std::ranges::any_of(schemes_, [&](const Scheme& scheme) {
    const auto* codes = find(tensor_name(module, scheme.layout->codes, stack));
    return (codes != nullptr && !float_type(codes->dtype)) ||
           find(tensor_name(module, scheme.layout->scales, stack)) != nullptr;
  });
}

// Linear layers ask for their codes first, so a quantised module that gets here is an embedding.
TensorView QuantizedTensors::matrix(const std::string& name, int64_t rows, int64_t columns) {
  if (const std::string module = name.substr(0, name.rfind('.')); is_quantized(module)) {
    fail<ModelError>(path().string(), ": the embedding \"", module, "\" is quantised, which is ",
                     "not supported; use a model that quantises only linear layers");
  }
  return StoredTensors::matrix(name, rows, columns);
}

Matrix QuantizedTensors::codes(const std::string& module, int outputs, int inputs) const {
  return is_quantized(module) ? open_codes(module, outputs, inputs, {}) : Matrix();
}

std::vector<Matrix> QuantizedTensors::matrices(const MatrixStack& stack) {
  if (!is_quantized(stack.name, {stack.count})) return StoredTensors::matrices(stack);
  // The shapes of a square matrix would not show which way its codes and their groups lie.
  if (stack.transposed && find(stack.name + "_blocks") == nullptr) {
    fail<ModelError>(path().string(), ": the experts in \"", stack.name, "\" are quantised in a ",
                     "transposed stack, which is not supported; use a model in MXFP4, or one with ",
                     "a module for each expert");
  }
  std::vector<Matrix> each;
  each.reserve(stack.count);
  for (int index = 0; index < stack.count; ++index) {
    each.push_back(open_codes(stack.name, stack.outputs, stack.inputs, {stack.count, index}));
  }
  return each;
}

Matrix QuantizedTensors::open_codes(const std::string& module, int outputs, int inputs,
                                    StackIndex stack) const {
  // A config bounds its own sizes, but not products such as the heads times their size.
  if (std::max(outputs, inputs) > kWhole) {
    fail<ModelError>(path().string(), ": config.json makes \"", module, "\" ", outputs, " by ",
                     inputs, ", but a quantised matrix has at most ", kWhole,
                     " rows and columns; use the config.json that came with these weights");
  }
  const auto read_as = [&](const Scheme& scheme) {
    return StoredModule{*this, module, outputs, inputs, scheme, stack};
  };
  std::vector<Fit> fits(schemes_.size());
  std::ranges::transform(schemes_, fits.begin(), [&](auto& each) { return read_as(each).fit(); });
  // Where none fits, opening the nearest says what is wrong.
  const Fit best_fit = std::ranges::max(fits);
  std::vector<const Scheme*> tied;
  for (size_t index = 0; index < fits.size(); ++index) {
    if (fits[index] == best_fit) tied.push_back(&schemes_[index]);
  }
  // Of schemes that the tensors cannot tell apart, the one that keeps the inputs finest counts.
  Scheme nearest = *tied.front();
  for (const Scheme* other : tied) nearest.inputs = std::min(nearest.inputs, other->inputs);
  const StoredModule best = read_as(nearest);
  Matrix matrix(best.layout().open(best));
  for (const Scheme* other : tied) {
    if (!same_blocks(best, read_as(*other))) {
      other->group_setting.reject("which gives \"", module, "\" as many scales as another of the ",
                                  "config's sizes does; use a model with one group size");
    }
  }
  return matrix;
}

}  // namespace warpfuse
