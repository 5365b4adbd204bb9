#include "checkpoint/quantized/declared_inputs.h"

#include <algorithm>
#include <cmath>

namespace warpfuse {
namespace {

constexpr std::string_view kScale = "input_scale";

bool has_zero_point(const StoredModule& module) {
  const auto* zero = module.find("input_zero_point");
  return zero != nullptr &&
         std::ranges::any_of(zero->bytes, [](std::byte byte) { return byte != std::byte{0}; });
}

float read_fixed_scale(const StoredModule& module) {
  // F32 stands in for a type that no scale has, so that the error names one that would do.
  const std::string_view stored = module.type_of(kScale);
  const uint8_t* data =
      module.data(kScale, float_type(stored) ? stored : "F32", module.find(kScale)->shape);
  const float scale = load_float(float_type(stored).value_or(DType::kF32),
                                 reinterpret_cast<const std::byte*>(data));
  if (std::isnormal(scale) && scale > 0) return scale;
  fail<ModelError>(module.describe(kScale), " holds ", scale,
                   ", which cannot be a scale; download the model again, or quantise it again");
}

}  // namespace

RowQuantizer read_declared_inputs(const StoredModule& module) {
  const Scheme& scheme = module.scheme;
  if (scheme.inputs == InputScales::kNone) return {};
  const bool fixed = scheme.inputs == InputScales::kStatic && module.is_lone_number(kScale) &&
                     !has_zero_point(module);
  return {scheme.codes, fixed ? read_fixed_scale(module) : 0};
}

}  // namespace warpfuse
