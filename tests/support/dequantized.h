// The weights that a back end multiplies by, worked out with no back end.
#pragma once

#include <vector>

#include "quant/encoding.h"

namespace warpfuse::test {

// [row][column] of what encode() gives, with the column scales divided out again.
inline std::vector<float> dequantized(const Matrix& matrix, const Encoding& encoding) {
  const WeightFormat format = encoding.format;
  const size_t columns = matrix.columns();
  const size_t groups = format.groups(matrix.columns());
  std::vector<uint8_t> codes(matrix.rows() * columns);
  std::vector<GroupScale> scales(matrix.rows() * groups);
  encode(matrix, encoding, {codes.data(), scales.data()});

  std::vector<float> values(codes.size());
  for (size_t index = 0; index < values.size(); ++index) {
    const size_t column = index % columns;
    const GroupScale group = scales[index / columns * groups + column / format.group_size];
    values[index] = weight_of(format.type, codes[index], group);
    if (!encoding.column_scales.empty()) values[index] /= encoding.column_scales[column];
  }
  return values;
}

inline TensorView view_of(const std::vector<float>& values, int columns) {
  return {DType::kF32, reinterpret_cast<const std::byte*>(values.data()),
          std::ssize(values) / columns, columns, columns};
}

}  // namespace warpfuse::test
