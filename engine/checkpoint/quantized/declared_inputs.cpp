#include "checkpoint/quantized/declared_inputs.h"

#include <algorithm>
#include <cmath>

namespace warpfuse {
namespace {

bool has_zero_point(const StoredModule& module) {
  const auto* zero = module.find("input_zero_point");
  return zero != nullptr &&
         std::ranges::any_of(zero->bytes, [](std::byte byte) { return byte != std::byte{0}; });
}

float read_fixed_scale(const StoredModule& module, std::string_view name) {
  const float scale = module.lone_number(name);
  if (std::isnormal(scale) && scale > 0) return scale;
  fail<ModelError>(module.describe(name), " holds ", scale, ", which cannot be a scale",
                   kCureForDamage);
}

}  // namespace

RowQuantizer read_declared_inputs(const StoredModule& module) {
  const Scheme& scheme = module.scheme;
  switch (scheme.inputs) {
    case InputScales::kNone:
      return {};
    case InputScales::kDynamic:
      return {scheme.type};
    case InputScales::kStatic:
      for (const std::string_view name : {"input_scale", "activation_scale"}) {
        if (!module.is_lone_number(name) || has_zero_point(module)) continue;
        return {scheme.type, read_fixed_scale(module, name)};
      }
      return {};
  }
  __builtin_unreachable();
}

}  // namespace warpfuse
