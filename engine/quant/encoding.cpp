#include "quant/encoding.h"

#include <algorithm>

#include "quant/quantizer.h"
#include "quant/whole_rows.h"

namespace warpfuse {
namespace {

void quantize_channels(const Matrix& matrix, const Encoding& encoding, CodedRows to) {
  const int columns = matrix.columns();
  std::vector<float> values(static_cast<size_t>(matrix.rows()) * columns);
  matrix.read_floats(values.data());
  const std::vector<float> column_scales = encoding.padded(encoding.column_scales, columns);
  const std::vector<int32_t>& order = encoding.input_order;

  std::vector<float> row(columns);
  for (size_t start = 0; start < values.size(); start += columns) {
    for (int column = 0; column < columns; ++column) {
      const int input = order.empty() ? column : order[column];
      row[column] = values[start + input] * column_scales[input];
    }
    const GroupScale scale =
        quantize_weights(encoding.format.type, row, largest_magnitude(row), to.codes + start);
    to.scales = std::fill_n(to.scales, encoding.format.groups(columns), scale);
  }
}

void quantize_groups(const Matrix& matrix, const Encoding& encoding, CodedRows to) {
  const int columns = matrix.columns();
  std::vector<float> values(static_cast<size_t>(matrix.rows()) * columns);
  matrix.read_floats(values.data());
  const std::vector<float> column_scales = encoding.padded(encoding.column_scales, columns);
  const std::vector<float> importance = encoding.padded(encoding.importance, columns);

  const int group_size = encoding.format.group_size;
  std::vector<float> row(importance.size());
  for (size_t start = 0; start < values.size(); start += columns) {
    for (int i = 0; i < columns; ++i) row[i] = values[start + i] * column_scales[i];
    for (int first = 0; first < columns; first += group_size) {
      const GroupQuantizer group(encoding.format, &row[first], &importance[first]);
      const int count = std::min(group_size, columns - first);
      for (int i = 0; i < count; ++i) to.codes[start + first + i] = group.code(i);
      *to.scales++ = group.scale();
    }
  }
}

#ifdef __x86_64__
// The same roundings, twice as quickly.
[[gnu::target("avx2"), gnu::flatten]] void quantize_groups_with_avx2(const Matrix& matrix,
                                                                     const Encoding& encoding,
                                                                     CodedRows to) {
  quantize_groups(matrix, encoding, to);
}
#endif

}  // namespace

std::vector<float> Encoding::padded(std::vector<float> per_column, int columns) const {
  per_column.resize(columns, 1);
  per_column.resize(round_up(columns, format.group_size), 0);
  return per_column;
}

void encode(const Matrix& matrix, const Encoding& encoding, CodedRows to) {
  if (encoding.keeps(matrix)) return matrix.read_codes(to);
  if (encoding.format.per_channel) return quantize_channels(matrix, encoding, to);
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return quantize_groups_with_avx2(matrix, encoding, to);
#endif
  quantize_groups(matrix, encoding, to);
}

}  // namespace warpfuse
