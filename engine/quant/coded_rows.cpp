#include "quant/coded_rows.h"

#include <algorithm>

#include "core/dtype.h"

namespace warpfuse {
namespace {

// weight = level × scale - minimum
struct Line {
  int zero = 0;
  float scale = 0;
  float minimum = 0;
};

Line line_of(ScaleKind kind, GroupScale group, const uint8_t* subscales) {
  switch (kind) {
    case ScaleKind::kGroup:
    case ScaleKind::kPowerOfTwo:
      return {group.zero(), group.scale()};
    case ScaleKind::kSigned:
      return {group.zero(), group.scale() * static_cast<float>(bits_as<int8_t>(subscales[0]))};
    case ScaleKind::kAffine:
      return {0, f16_to_float(group.word & 0xffffU) * static_cast<float>(subscales[0]),
              f16_to_float(group.word >> 16) * static_cast<float>(subscales[1])};
    case ScaleKind::kE4m3:
      return {0, bits_as<float>(group.word) * e4m3_to_float(subscales[0])};
  }
  __builtin_unreachable();
}

}  // namespace

void dequantize(WeightFormat format, CodedRows row, int columns, float* to) {
  with_quant_type(format.type, [&]<QuantType kType>() {
    constexpr QuantTraits kTraits = traits_of(kType);
    const int length = kTraits.subgroup > 0 ? kTraits.subgroup : format.group_size;
    for (int first = 0; first < columns; first += length, row.subscales += kTraits.subscales()) {
      const auto [zero, scale, minimum] =
          line_of(kTraits.scales, row.scales[first / format.group_size], row.subscales);
      for (int column = first; column < std::min(first + length, columns); ++column) {
        to[column] = level_of(kType, row.codes[column], zero) * scale - minimum;
      }
    }
  });
}

}  // namespace warpfuse
