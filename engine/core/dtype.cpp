#include "core/dtype.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace warpfuse {

std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return "fp32";
    case DType::kF16:
      return "fp16";
    case DType::kBF16:
      return "bf16";
  }
  __builtin_unreachable();
}

float f16_to_float(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t shifted = (bits & 0x7fffU) << 13;
  if ((bits & 0x7c00U) == 0x7c00U) return std::bit_cast<float>(sign | 0x7f800000U | shifted);
  if ((bits & 0x7c00U) == 0) {
    const float subnormal = static_cast<float>(bits & 0x3ffU) * 0x1p-24F;
    return sign != 0 ? -subnormal : subnormal;
  }
  return std::bit_cast<float>(sign | (shifted + (112U << 23)));  // the biases differ by 112
}

float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t float_to_f16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000U;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7e00U;
  if (magnitude >= 65520.0F) return sign | 0x7c00U;
  // Floats near 0.5 are as far apart as FP16 subnormals, so the addition does the rounding.
  if (magnitude < 0x1p-14F) return sign | (std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7ffU);
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - (112U << 23);
  return sign | ((bits + 0xfffU + ((bits >> 13) & 1U)) >> 13);
}

uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return (bits >> 16) | 0x40U;
  return (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
}

float load_float(DType dtype, const std::byte* element) {
  const auto read = [&](auto value) {
    std::memcpy(&value, element, sizeof value);
    return value;
  };
  switch (dtype) {
    case DType::kF32:
      return read(float{});
    case DType::kF16:
      return f16_to_float(read(uint16_t{}));
    case DType::kBF16:
      return bf16_to_float(read(uint16_t{}));
  }
  __builtin_unreachable();
}

}  // namespace warpfuse
