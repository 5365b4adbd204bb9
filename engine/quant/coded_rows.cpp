#include "quant/coded_rows.h"

#include <algorithm>

#include "core/dtype.h"

namespace warpfuse {

SubgroupScale scale_at(WeightFormat format, CodedRows row, int column) {
  const QuantTraits traits = traits_of(format.type);
  const GroupScale group = row.scales[column / format.group_size];
  const uint8_t* subscales = row.subscales + format.subscales(column);
  switch (traits.scales) {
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

void dequantize(WeightFormat format, CodedRows row, int columns, float* to) {
  with_quant_type(format.type, [&]<QuantType kType>() {
    constexpr QuantTraits kTraits = traits_of(kType);
    const int length = kTraits.subgroup > 0 ? kTraits.subgroup : format.group_size;
    for (int first = 0; first < columns; first += length) {
      const auto [zero, scale, minimum] = scale_at(format, row, first);
      for (int column = first; column < std::min(first + length, columns); ++column) {
        to[column] = level_of(kType, row.codes[column], zero) * scale - minimum;
      }
    }
  });
}

}  // namespace warpfuse
