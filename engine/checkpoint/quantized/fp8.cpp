// The config of quant_method "fp8", as transformers and vLLM read it.
#include "checkpoint/quantized/row_major.h"

namespace warpfuse {
namespace {

InputScales read_input_scales(const Json& activation_scheme) {
  const std::string name = read_name(activation_scheme, "dynamic");
  if (name == "static") return InputScales::kStatic;
  return name == "dynamic" ? InputScales::kDynamic : InputScales::kNone;
}

}  // namespace

std::vector<Scheme> read_fp8(const Json& config) {
  if (read_name(config["fmt"], "e4m3") != "e4m3") {
    config["fmt"].reject("which is not supported; use a model in E4M3");
  }
  // GPTQModel's FP8 has the same names, but its scales divide.
  if (const Json semantics = config["weight_scale_semantics"]) {
    semantics.reject("which is not supported; use a model whose FP8 scales multiply");
  }
  const Json block = config["weight_block_size"];
  std::vector<Scheme> schemes;
  const auto add = [&](Scheme scheme) {
    // With blocks of weights, dynamic inputs have a scale for each group of columns.
    if (scheme.group_size != kWhole && scheme.inputs == InputScales::kDynamic)
      scheme.inputs = InputScales::kNone;
    schemes.push_back(scheme);
  };
  for (const Layout* layout : {&kFp8BytesScaleInv, &kFp8Bytes}) {
    Scheme scheme{.layout = layout,
                  .type = QuantType::kFp8,
                  .block_rows = kWhole,
                  .group_setting = block,
                  .inputs = read_input_scales(config["activation_scheme"])};
    if (block) read_block(block, scheme);
    add(scheme);
    // Without the key, vLLM expects a scale for each tensor and transformers one for each block.
    if (!block.exists()) {
      scheme.block_rows = scheme.group_size = 128;
      add(scheme);
    }
  }
  return schemes;
}

}  // namespace warpfuse
