// Quantising a whole row to 8 bits with one scale and no zero point: the weights of one output, or
// the inputs of one prompt row. The host and the GPU both run this code.
#pragma once

#include "quant/format.h"

namespace warpfuse {

// An INT8 input is an outlier from this many times the row's mean magnitude on. For normally
// distributed values that is 9.6 standard deviations.
inline constexpr float kOutlierRatio = 12;

struct RowQuantizer {
  QuantType type = QuantType::kNone;  // kFp8 or kInt8, unless nothing is to be quantised
  float fixed_scale = 0;              // from the checkpoint; if zero, each row has its own
  // The scale then suits the bulk of an INT8 row, and the levels of its outliers take 16 bits.
  bool keeps_outliers = false;

  bool operator==(const RowQuantizer&) const = default;

  // From the largest and the mean of the row's magnitudes. A `largest` that is not finite gives
  // NaN, which must reach the logits.
  WARPFUSE_HOST_DEVICE float scale(float largest, float mean) const {
    constexpr float kSmallestScale = 0x1p-100F;
    const float not_finite = largest * 0;
    if (fixed_scale > 0) return fixed_scale + not_finite;
    float scale = largest / (type == QuantType::kFp8 ? kLargestE4m3 : kTopLevel);
    if (keeps_outliers) {
      scale = clamp_number(mean * (kOutlierRatio / kTopLevel), largest / kTopOutlierLevel, scale);
    }
    return (scale > kSmallestScale ? scale : kSmallestScale) + not_finite;
  }

  WARPFUSE_HOST_DEVICE float top_integer_level() const {
    return keeps_outliers ? kTopOutlierLevel : kTopLevel;
  }

  // These take a value times the inverse of its row's scale.

  WARPFUSE_HOST_DEVICE float integer_level(float scaled) const {
    const float top = top_integer_level();
    return round_to_integer(clamp_number(scaled, -top - 1, top));
  }

  WARPFUSE_HOST_DEVICE float level(float scaled) const {
    return type == QuantType::kFp8 ? e4m3_to_float(float_to_e4m3(scaled)) : integer_level(scaled);
  }

  // Of a weight in a per-channel format.
  WARPFUSE_HOST_DEVICE uint8_t code(float scaled) const {
    if (type == QuantType::kFp8) return float_to_e4m3(scaled);
    return static_cast<uint8_t>(integer_level(scaled) + kMiddleCode);
  }

  // The scale of such a row. Its values are to be multiplied by the inverse of this one's scale().
  WARPFUSE_HOST_DEVICE GroupScale stored_scale(float largest) const {
    if (largest * 0 != 0) return GroupScale::not_a_number();
    return GroupScale::of(scale(largest, 0), type == QuantType::kInt8 ? kMiddleCode : 0);
  }

 private:
  static constexpr float kTopLevel = 127;
  static constexpr float kTopOutlierLevel = 256 * kTopLevel;  // both of its bytes may be signed
};

// Whether 8-bit inputs can be multiplied by codes of this format, as they are.
constexpr bool takes_quantized_inputs(WeightFormat format) {
  return format.per_channel || (format.type == QuantType::kFp8 && format.group_size >= 128);
}

}  // namespace warpfuse
