// NVFP4: E2M1 codes, low nibbles first, with an E4M3 scale for 16 inputs and an FP32 one for the
// tensor. Also the config of ModelOpt, which stores its other layers in plain FP8.
#include <algorithm>
#include <cmath>

#include "checkpoint/quantized/row_major.h"
#include "checkpoint/quantized/stored_module.h"
#include "checkpoint/quantized/words.h"

namespace warpfuse {
namespace {

constexpr int kNvfp4Inputs = traits_of(QuantType::kNvfp4).subgroup;

class Nvfp4Codes final : public StoredCodes {
 public:
  Nvfp4Codes(const StoredModule& module, float tensor_scale)
      : StoredCodes({module.rows, module.columns, module.scheme.format(module.columns)}),
        codes_(module.codes()),
        subscales_(module.per_block(module.layout().scales, "F8_E4M3")),
        tensor_scale_{bits_as<uint32_t>(tensor_scale)},
        description_(module.describe(module.layout().scales)) {
    if (module.columns % kNvfp4Inputs != 0) {
      fail<ModelError>(description_, " is for ", module.columns, " inputs, but NVFP4 needs a ",
                       "multiple of ", kNvfp4Inputs, "; use the unquantised model");
    }
  }

  void read(int first_row, int count, CodedRows to) const override {
    constexpr uint8_t kNan = 0x7f;  // with either sign
    const WeightFormat format = header().format;
    const int columns = header().columns;
    const size_t size = format.subscales(columns);
    const std::span subscales(subscales_ + first_row * size, count * size);
    if (std::ranges::any_of(subscales, [](uint8_t byte) { return (byte & kNan) == kNan; })) {
      fail<ModelError>(description_, " holds a NaN, which cannot be a scale", kCureForDamage);
    }
    std::ranges::copy(subscales, to.subscales);
    std::fill_n(to.scales, static_cast<size_t>(count) * format.groups(columns), tensor_scale_);
    unpack_rows(codes_ + int64_t{first_row} * columns / 2, bits_of(format.type), count, columns,
                to.codes);
  }

 private:
  const uint8_t* codes_;
  const uint8_t* subscales_;
  GroupScale tensor_scale_;
  std::string description_;
};

std::shared_ptr<const StoredCodes> open_nvfp4(const StoredModule& module, std::string_view name,
                                              bool divides) {
  const float stored = module.lone_number(name);
  const float scale = divides ? 1 / stored : stored;
  if (!std::isfinite(stored) || !std::isfinite(scale * kLargestE4m3)) {
    fail<ModelError>(module.describe(name), " holds ", stored, ", which cannot be a scale",
                     kCureForDamage);
  }
  return std::make_shared<Nvfp4Codes>(module, scale);
}

constexpr Layout nvfp4_layout(std::string_view codes, decltype(Layout::open) open) {
  return {.codes = codes,
          .scales = "weight_scale",
          .code_type = "U8",
          .code_shape =
              [](int rows, int columns, int /*codes_per_word*/) {
                return std::vector<int64_t>{rows, ceil_div(columns, 2)};
              },
          .open = open};
}

constexpr Layout kModelOptNvfp4 = nvfp4_layout("weight", [](const StoredModule& module) {
  return open_nvfp4(module, "weight_scale_2", /*divides=*/false);
});
constexpr Layout kPackedNvfp4 = nvfp4_layout("weight_packed", [](const StoredModule& module) {
  return open_nvfp4(module, "weight_global_scale", /*divides=*/true);
});

Scheme nvfp4_scheme(const Layout& layout, const Json& group_size) {
  if (group_size.value_or(kNvfp4Inputs) != kNvfp4Inputs) {
    group_size.reject("which is not supported; use a model whose NVFP4 groups have ", kNvfp4Inputs,
                      " columns");
  }
  return {.layout = &layout,
          .type = QuantType::kNvfp4,
          .group_size = kNvfp4Inputs,
          .group_setting = group_size};
}

// The other algorithms also rescale the inputs, or have layouts of their own.
Scheme read_modelopt_layer(const Json& layer) {
  const std::string algorithm = read_name(layer["quant_algo"], "");
  if (algorithm == "nvfp4" || algorithm == "w4a16_nvfp4") {
    return nvfp4_scheme(kModelOptNvfp4, layer["group_size"]);
  }
  if (algorithm != "fp8") {
    layer["quant_algo"].reject("which is not supported; use a model in NVFP4, W4A16_NVFP4 or FP8");
  }
  return {.layout = &kFp8Bytes,
          .type = QuantType::kFp8,
          .block_rows = kWhole,
          .group_setting = layer["quant_algo"],
          .inputs = InputScales::kStatic};
}

}  // namespace

Scheme read_packed_nvfp4(const Json& weights) {
  return nvfp4_scheme(kPackedNvfp4, weights["group_size"]);
}

std::vector<Scheme> read_modelopt(const Json& config) {
  const Json settings = config["quantization"] ? config["quantization"] : config;
  if (!settings["quant_algo"]) return {};  // it quantises only the cache
  if (read_name(settings["quant_algo"], "") != "mixed_precision") {
    return {read_modelopt_layer(settings)};
  }
  const Json layers = settings["quantized_layers"];
  if (!layers) layers.reject("but must give each layer's algorithm; export the model again");
  std::vector<Scheme> schemes;
  for (const auto& [name, layer] : layers.members()) schemes.push_back(read_modelopt_layer(layer));
  return schemes;
}

}  // namespace warpfuse
