// The weights that a back end multiplies by, worked out with no back end.
#pragma once

#include <vector>

#include "quant/coded_rows.h"
#include "quant/encoding.h"

namespace warpfuse::test {

// [row][column] of what encode() gives, with the column scales divided out again.
inline std::vector<float> dequantized(const Matrix& matrix, const Encoding& encoding) {
  const WeightFormat format = encoding.format;
  const int columns = matrix.columns();
  CodedBuffer coded(format, matrix.rows(), columns);
  encode(matrix, encoding, coded.rows());

  std::vector<float> values(static_cast<size_t>(matrix.rows()) * columns);
  for (int row = 0; row < matrix.rows(); ++row) {
    float* weights = &values[static_cast<size_t>(row) * columns];
    dequantize(format, coded.rows().from(row, format, columns), columns, weights);
    for (const float scale : encoding.column_scales) *weights++ /= scale;
  }
  return values;
}

inline TensorView view_of(const std::vector<float>& values, int columns) {
  return TensorView::of_floats(values.data(), std::ssize(values) / columns, columns);
}

}  // namespace warpfuse::test
