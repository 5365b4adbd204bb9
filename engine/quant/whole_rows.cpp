#include "quant/whole_rows.h"

#include <algorithm>
#include <cmath>

namespace warpfuse {
namespace {

float mean_magnitude(std::span<const float> row) {
  double sum = 0;
  for (const float value : row) sum += std::abs(value);
  return static_cast<float>(sum / static_cast<double>(row.size()));
}

GroupScale quantize_to_8_bits(RowQuantizer quantizer, std::span<const float> row, float largest,
                              uint8_t* to) {
  const GroupScale scale = quantizer.stored_scale(largest);
  const float inverse = 1 / scale.scale();
  for (const float value : row) *to++ = quantizer.code(value * inverse);
  return scale;
}

// Levels from -7 to 7.
GroupScale quantize_to_int4(std::span<const float> row, float largest, uint8_t* to) {
  constexpr int kZero = 8;
  const GroupScale scale = GroupScale::of(std::max(largest / (kZero - 1), 0x1p-100F),
                                          kZero * traits_of(QuantType::kInt4).zero_steps);
  for (const float value : row) *to++ = std::lrint(value / scale.scale()) + kZero;
  return scale;
}

}  // namespace

// Compared as integers, a NaN is larger than any number, so it is not lost.
float largest_magnitude(std::span<const float> row) {
  int32_t largest = 0;
  for (const float value : row) largest = std::max(largest, bits_as<int32_t>(std::abs(value)));
  return bits_as<float>(largest);
}

GroupScale quantize_weights(QuantType type, std::span<const float> row, float largest,
                            uint8_t* to) {
  return type == QuantType::kInt4 ? quantize_to_int4(row, largest, to)
                                  : quantize_to_8_bits({type}, row, largest, to);
}

void round_inputs(RowQuantizer quantizer, std::span<float> row) {
  const float scale = quantizer.scale(largest_magnitude(row), mean_magnitude(row));
  const float inverse = 1 / scale;
  for (float& value : row) value = quantizer.level(value * inverse) * scale;
}

}  // namespace warpfuse
