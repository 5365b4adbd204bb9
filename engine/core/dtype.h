// Floating-point element types and their conversions on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace warpfuse {

enum class DType : uint8_t { kF32, kF16, kBF16 };

constexpr size_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return 4;
    case DType::kF16:
    case DType::kBF16:
      return 2;
  }
  __builtin_unreachable();
}

constexpr int bits_of(DType dtype) { return 8 * static_cast<int>(size_of(dtype)); }

// "fp32", "fp16" or "bf16", as the options spell them.
std::string_view name_of(DType dtype);

// Narrowing rounds to the nearest value, ties to even.
float f16_to_float(uint16_t bits);
float bf16_to_float(uint16_t bits);
uint16_t float_to_f16(float value);
uint16_t float_to_bf16(float value);

// Reads one element, which need not be aligned.
float load_float(DType dtype, const std::byte* element);

}  // namespace warpfuse
