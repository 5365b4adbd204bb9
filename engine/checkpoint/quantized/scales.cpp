#include "checkpoint/quantized/scales.h"

#include <cmath>

namespace warpfuse {
namespace {

constexpr std::string_view kE8m0 = "F8_E8M0";

// GroupScale could round anything larger up to infinity.
constexpr float kLargestScale = 0x1p127F;

}  // namespace

Scales::Scales(const StoredModule& module) {
  const Layout& layout = module.layout();
  std::string_view type = layout.byte_scales ? "U8" : module.float_type_of(layout.scales);
  if (module.type_of(layout.scales) == kE8m0) type = kE8m0;
  description_ = module.describe(layout.scales);
  type_ = float_type(type);
  data_ = module.per_block(layout.scales, type);
  block_stride_ = layout.transposed_scales ? 1 : module.groups();
  group_stride_ = layout.transposed_scales ? module.blocks() : 1;
}

float Scales::at(int block, int group) const {
  const int64_t index = block * block_stride_ + group * group_stride_;
  const float scale =
      type_
          ? load_float(*type_, reinterpret_cast<const std::byte*>(data_) + index * size_of(*type_))
          : GroupScale::of_e8m0(data_[index]).scale();
  if (std::abs(scale) <= kLargestScale) return scale;
  fail<ModelError>(description_, " holds ", scale, " at element ", index,
                   ", which cannot be a scale", kCureForDamage);
}

}  // namespace warpfuse
