// The forms in which back ends hold a matrix. Every published layout is converted to one of them.
// A quantised weight is the level of its code times the scale of its group, which is a run of one
// row's columns. Levels are exact in FP16 and in BF16, so a kernel adds no error by unpacking them.
// Some types also have a small scale for each subgroup of a group, as ScaleKind says.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

#include "core/math.h"

namespace warpfuse {

enum class QuantType : uint8_t {
  kNone,
  kInt8,
  kFp8,
  kInt4,
  kMxfp4,
  kQ2K,
  kQ4K,
  kQ5K,
  kQ6K,
  kNvfp4
};

// What weights can be quantised to. The other types only hold what a checkpoint stores.
inline constexpr QuantType kQuantTypes[] = {QuantType::kInt8, QuantType::kFp8, QuantType::kInt4};

// How a code becomes a level.
enum class CodeKind : uint8_t {
  kNone,     // the weights are plain floating-point numbers
  kInteger,  // level = code - zero point
  kE4m3,     // level = the code read as an 8-bit float
  kE2m1,     // level = the code read as a 4-bit float
};

// How a level becomes a weight.
enum class ScaleKind : uint8_t {
  kGroup,       // weight = level × the group's scale
  kPowerOfTwo,  // the same, with a scale from 2⁻¹²⁷ to 2¹²⁷, which a back end holds in a byte
  // The rest have subscales, which are bytes.
  kSigned,  // weight = level × the group's scale × a signed byte. The zero is the middle code
  // weight = code × d × a byte - dmin × the next byte; see GroupScale::of_halves(). In Q2_K those
  // are below 16.
  kAffine,
  kE4m3,  // weight = level × the group's whole word as FP32 × a byte read as E4M3
};

// All that packing, unpacking and the quantisers know of a type. Both back ends derive its block
// layout from `bits`, and its dequantisation from `kind` and `zero_steps`.
struct QuantTraits {
  const char* name;  // as the options spell it
  CodeKind kind;
  int bits;            // of a code, or of a tensor core's operand if there is none
  int zero_steps;      // a GroupScale counts its zero point in this many steps from code to code
  int smallest_group;  // that the kernels take
  ScaleKind scales = ScaleKind::kGroup;
  int subgroup = 0;  // columns that share their subscales, if there are any. It divides a row

  WARPFUSE_HOST_DEVICE constexpr int subscales() const {  // of one subgroup
    return subgroup == 0 ? 0 : scales == ScaleKind::kAffine ? 2 : 1;
  }
  WARPFUSE_HOST_DEVICE constexpr int group_scale_bytes() const {  // as a back end holds one
    return scales == ScaleKind::kPowerOfTwo ? 1 : 4;
  }
  WARPFUSE_HOST_DEVICE constexpr float zero_unit() const {
    return 1.0F / static_cast<float>(zero_steps);
  }
};

inline constexpr int kSmallestGroup = 32;
inline constexpr int kLargestGroup = 512;  // a scale for more columns is repeated
inline constexpr int kMiddleCode = 128;

WARPFUSE_HOST_DEVICE constexpr QuantTraits traits_of(QuantType type) {
  switch (type) {
    case QuantType::kNone:
      return {"unquantised", CodeKind::kNone, 16, 1, kSmallestGroup};
    case QuantType::kInt8:
      return {"int8", CodeKind::kInteger, 8, 1, kSmallestGroup};
    case QuantType::kFp8:
      return {"fp8", CodeKind::kE4m3, 8, 1, 2 * kSmallestGroup};
    case QuantType::kInt4:
      return {"int4", CodeKind::kInteger, 4, 16, kSmallestGroup};
    case QuantType::kMxfp4:
      return {"mxfp4", CodeKind::kE2m1, 4, 1, kSmallestGroup, ScaleKind::kPowerOfTwo};
    case QuantType::kQ2K:
      return {"q2_k", CodeKind::kInteger, 2, 1, kSmallestGroup, ScaleKind::kAffine, 16};
    case QuantType::kQ4K:
      return {"q4_k", CodeKind::kInteger, 4, 1, kSmallestGroup, ScaleKind::kAffine, 32};
    case QuantType::kQ5K:
      return {"q5_k", CodeKind::kInteger, 5, 1, kSmallestGroup, ScaleKind::kAffine, 32};
    case QuantType::kQ6K:
      return {"q6_k", CodeKind::kInteger, 6, 1, kSmallestGroup, ScaleKind::kSigned, 16};
    case QuantType::kNvfp4:
      return {"nvfp4", CodeKind::kE2m1, 4, 1, kSmallestGroup, ScaleKind::kE4m3, 16};
  }
  __builtin_unreachable();
}

// Calls `visit.operator()<kType>()`, so that a kernel is compiled for each type.
WARPFUSE_DISPATCH
template <class Visitor>
WARPFUSE_HOST_DEVICE decltype(auto) with_quant_type(QuantType type, Visitor visit) {
  switch (type) {
    case QuantType::kNone:
      return visit.template operator()<QuantType::kNone>();
    case QuantType::kInt8:
      return visit.template operator()<QuantType::kInt8>();
    case QuantType::kFp8:
      return visit.template operator()<QuantType::kFp8>();
    case QuantType::kInt4:
      return visit.template operator()<QuantType::kInt4>();
    case QuantType::kMxfp4:
      return visit.template operator()<QuantType::kMxfp4>();
    case QuantType::kQ2K:
      return visit.template operator()<QuantType::kQ2K>();
    case QuantType::kQ4K:
      return visit.template operator()<QuantType::kQ4K>();
    case QuantType::kQ5K:
      return visit.template operator()<QuantType::kQ5K>();
    case QuantType::kQ6K:
      return visit.template operator()<QuantType::kQ6K>();
    case QuantType::kNvfp4:
      return visit.template operator()<QuantType::kNvfp4>();
  }
  __builtin_unreachable();
}

WARPFUSE_HOST_DEVICE constexpr int bits_of(QuantType type) { return traits_of(type).bits; }
constexpr std::string_view name_of(QuantType type) { return traits_of(type).name; }

constexpr std::optional<QuantType> quant_type_named(std::string_view name) {
  for (const QuantType type : kQuantTypes) {
    if (name == name_of(type)) return type;
  }
  return std::nullopt;
}

struct WeightFormat {
  QuantType type = QuantType::kNone;
  // A power of two from the type's smallest group to kLargestGroup. A row's last one may be short.
  int group_size = 0;
  // All groups of a row have one scale, and in INT8 the zero point kMiddleCode. Only with 8-bit
  // codes in groups of kLargestGroup.
  bool per_channel = false;

  bool quantized() const { return type != QuantType::kNone; }
  WARPFUSE_HOST_DEVICE int groups(int columns) const { return ceil_div(columns, group_size); }
  int subscales(int columns) const {  // of a row
    const QuantTraits traits = traits_of(type);
    return traits.subgroup == 0 ? 0 : columns / traits.subgroup * traits.subscales();
  }
  bool operator==(const WeightFormat&) const = default;

  // Whether a matrix in the other format is in this one too.
  bool includes(WeightFormat other) const {
    return type == other.type && group_size == other.group_size &&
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

// An FP32 scale whose lowest byte gives way to the zero point. FP16 and BF16 scales stay exact.
struct GroupScale {
  uint32_t word = 0;

  WARPFUSE_HOST_DEVICE static GroupScale of(float scale, int zero) {
    return {((bits_as<uint32_t>(scale) + 0x80U) & ~0xffU) | static_cast<uint32_t>(zero)};
  }
  // With ScaleKind::kAffine the word is instead two FP16 numbers.
  static GroupScale of_halves(uint16_t d, uint16_t dmin) { return {d | uint32_t{dmin} << 16}; }
  // With ScaleKind::kPowerOfTwo: 2^(byte - 127). The byte 255 is not a number.
  WARPFUSE_HOST_DEVICE static GroupScale of_e8m0(uint8_t byte) {
    return {byte == 0 ? 1U << 22 : uint32_t{byte} << 23};
  }
  // For values that are not all finite, which must show in the logits.
  WARPFUSE_HOST_DEVICE static GroupScale not_a_number() { return {0x7fc00000U}; }

  WARPFUSE_HOST_DEVICE float scale() const { return bits_as<float>(word & ~0xffU); }
  WARPFUSE_HOST_DEVICE int zero() const { return static_cast<int>(word & 0xffU); }
  WARPFUSE_HOST_DEVICE uint8_t e8m0() const { return static_cast<uint8_t>(word >> 23); }
  bool operator==(const GroupScale&) const = default;
};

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

// A sign bit over the levels 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
WARPFUSE_HOST_DEVICE float e2m1_to_float(uint8_t code) {
  const float value = static_cast<float>(0xc8643210U >> 4 * (code & 7U) & 0xfU) / 2;
  return code < 8 ? value : -value;
}

WARPFUSE_HOST_DEVICE float level_of(QuantType type, uint8_t code, int zero) {
  const QuantTraits traits = traits_of(type);
  switch (traits.kind) {
    case CodeKind::kInteger:
      return static_cast<float>(code) - static_cast<float>(zero) * traits.zero_unit();
    case CodeKind::kE4m3:
      return e4m3_to_float(code);
    case CodeKind::kE2m1:
      return e2m1_to_float(code);
    case CodeKind::kNone:
      break;
  }
  __builtin_unreachable();
}

// Only for a type without subscales.
WARPFUSE_HOST_DEVICE float weight_of(QuantType type, uint8_t code, GroupScale group) {
  return level_of(type, code, group.zero()) * group.scale();
}

// A view of consecutive rows of a quantised matrix, in no back end's layout.
struct CodedRows {
  uint8_t* codes;                // [row][column], a byte each
  GroupScale* scales;            // [row][group]
  uint8_t* subscales = nullptr;  // [row][subgroup][subscale], if the type has any

  CodedRows from(size_t row, WeightFormat format, int columns) const {
    return {codes + row * columns, scales + row * format.groups(columns),
            subscales + row * format.subscales(columns)};
  }
};

}  // namespace warpfuse
