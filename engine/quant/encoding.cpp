#include "quant/encoding.h"

#include <algorithm>

#include "quant/quantizer.h"

namespace warpfuse {

void encode(const Matrix& matrix, const Encoding& encoding, CodedRows to) {
  if (encoding.keeps(matrix)) return matrix.read_codes(to);
  const int columns = matrix.columns();
  std::vector<float> values(static_cast<size_t>(matrix.rows()) * columns);
  matrix.read_floats(values.data());
  const auto or_ones = [&](const std::vector<float>& vector) {
    return vector.empty() ? std::vector<float>(columns, 1) : vector;
  };
  const std::vector<float> column_scales = or_ones(encoding.column_scales);
  const std::vector<float> importance = or_ones(encoding.importance);

  const WeightFormat format = encoding.format;
  for (size_t start = 0; start < values.size(); start += columns) {
    for (int first = 0; first < columns; first += format.group_size) {
      const int count = std::min(format.group_size, columns - first);
      const GroupQuantizer group(
          format.codes, count,
          [&](int i) { return values[start + first + i] * column_scales[first + i]; },
          [&](int i) { return importance[first + i]; });
      *to.scales++ = group.scale();
      for (int i = 0; i < count; ++i) *to.codes++ = group.code(i);
    }
  }
}

}  // namespace warpfuse
