// The forms in which back ends hold a matrix. Every published layout is converted to one of them.
//
// A quantised weight is the level of its code times the scale of its group, which is a run of one
// row's columns. Levels are exact in FP16 and in BF16, so a kernel adds no error by unpacking them.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

#include "core/math.h"

namespace warpfuse {

enum class Codes : uint8_t {
  kNone,  // plain floating-point numbers
  kInt8,  // level = code - zero
  kFp8,   // level = the code read as E4M3
  kInt4,  // level = code - zero / 16
};

WARPFUSE_HOST_DEVICE constexpr int bits_of(Codes codes) { return codes == Codes::kInt4 ? 4 : 8; }

// "int8", "fp8" or "int4", as the options spell them.
std::string_view name_of(Codes codes);
std::optional<Codes> codes_named(std::string_view name);

inline constexpr int kSmallestGroup = 32;
inline constexpr int kLargestGroup = 512;  // a scale for more columns is repeated
inline constexpr int kMiddleCode = 128;

struct WeightFormat {
  Codes codes = Codes::kNone;
  // A power of two from kSmallestGroup to kLargestGroup, and at least 64 in FP8. A row's last group
  // may be short.
  int group_size = 0;
  // All groups of a row have one scale, and in INT8 the zero kMiddleCode. Only with 8-bit codes in
  // groups of kLargestGroup.
  bool per_channel = false;

  bool quantized() const { return codes != Codes::kNone; }
  WARPFUSE_HOST_DEVICE int groups(int columns) const { return ceil_div(columns, group_size); }
  bool operator==(const WeightFormat&) const = default;

  // Whether a matrix in the other format is in this one too.
  bool includes(WeightFormat other) const {
    return codes == other.codes && group_size == other.group_size &&
           (other.per_channel || !per_channel);
  }
};

template <class To, class From>
WARPFUSE_HOST_DEVICE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// An FP32 scale whose lowest byte gives way to the zero. FP16 and BF16 scales stay exact.
struct GroupScale {
  uint32_t word = 0;

  WARPFUSE_HOST_DEVICE static GroupScale of(float scale, int zero) {
    return {((bits_as<uint32_t>(scale) + 0x80U) & ~0xffU) | static_cast<uint32_t>(zero)};
  }
  // For values that are not all finite, which must show in the logits.
  WARPFUSE_HOST_DEVICE static GroupScale not_a_number() { return {0x7fc00000U}; }

  WARPFUSE_HOST_DEVICE float scale() const { return bits_as<float>(word & ~0xffU); }
  WARPFUSE_HOST_DEVICE int zero() const { return static_cast<int>(word & 0xffU); }
  bool operator==(const GroupScale&) const = default;
};

inline constexpr int kInt4ZeroSteps = 16;  // of an INT4 zero, from one code to the next
inline constexpr float kLargestE4m3 = 448;

// NaN gives `lowest`.
WARPFUSE_HOST_DEVICE float clamp_number(float value, float lowest, float highest) {
  value = value > lowest ? value : lowest;
  return value < highest ? value : highest;
}

// Ties go to even. `value` must be below 2^22 in magnitude.
WARPFUSE_HOST_DEVICE float round_to_integer(float value) { return value + 0x1.8p23F - 0x1.8p23F; }

// The two NaN codes read as ±480. Readers of checkpoints refuse them.
WARPFUSE_HOST_DEVICE float e4m3_to_float(uint8_t code) {
  const uint32_t magnitude = code & 0x7fU;
  const float value = magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F
                                    : bits_as<float>((magnitude << 20) + (120U << 23));
  return code < 0x80 ? value : -value;
}

// Rounds to the nearest value, ties to even, and saturates.
WARPFUSE_HOST_DEVICE uint8_t float_to_e4m3(float value) {
  const uint32_t sign = bits_as<uint32_t>(value) >> 24 & 0x80U;
  const float absolute = value < 0 ? -value : value;
  const float magnitude = absolute < kLargestE4m3 ? absolute : kLargestE4m3;
  const uint32_t bits = bits_as<uint32_t>(magnitude) & 0x7fffffffU;
  const uint32_t normal = (bits + 0x7ffffU + (bits >> 20 & 1U) - (120U << 23)) >> 20;
  const uint32_t subnormal = bits_as<uint32_t>(magnitude + 0x1p14F) & 0xfU;
  return static_cast<uint8_t>(sign | (magnitude < 0x1p-6F ? subnormal : normal));
}

WARPFUSE_HOST_DEVICE float level_of(Codes codes, uint8_t code, int zero) {
  if (codes == Codes::kFp8) return e4m3_to_float(code);
  if (codes == Codes::kInt8) return static_cast<float>(code - zero);
  return static_cast<float>(code * kInt4ZeroSteps - zero) / kInt4ZeroSteps;
}

WARPFUSE_HOST_DEVICE float weight_of(Codes codes, uint8_t code, GroupScale group) {
  return level_of(codes, code, group.zero()) * group.scale();
}

// A view of consecutive rows of a quantised matrix, in no back end's layout.
struct CodedRows {
  uint8_t* codes;      // [row][column], a byte each
  GroupScale* scales;  // [row][group]
};

}  // namespace warpfuse
