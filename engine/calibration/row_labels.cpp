#include "calibration/row_labels.h"

#include <bit>
#include <iterator>
#include <utility>

namespace warpfuse::calibration {

Matrix RowLabels::adapted(const std::string& module, Matrix weight) {
  return module.ends_with("lm_head") ? weight : label({module + ".weight", std::move(weight)});
}

std::vector<Matrix> RowLabels::matrices(const MatrixStack& stack) {
  std::vector<Matrix> each = StoredTensors::matrices(stack);
  for (Matrix& matrix : each) matrix = label({stack.name, matrix});
  return each;
}

RowLabels::Origin RowLabels::origin_of(const Matrix& part, int row) const {
  std::vector<float> values(part.columns());
  part.slice_rows(row, 1).read_floats(values.data());
  const auto number = std::bit_cast<uint32_t>(values.front());
  const auto& [first, stored] = *std::prev(by_first_label_.upper_bound(number));
  return {&stored, static_cast<int>(number - first)};
}

Matrix RowLabels::label(Stored stored) {
  ComputedRows rows{stored.weight.rows(), stored.weight.columns(), stored.weight.dtype()};
  const uint32_t first = std::exchange(next_label_, next_label_ + rows.rows);
  rows.read = [first, columns = rows.columns](int first_row, int count, float* to) {
    for (int row = first_row; row < first_row + count; ++row, to += columns) {
      *to = std::bit_cast<float>(first + row);
    }
  };
  by_first_label_.emplace(first, std::move(stored));
  return Matrix(std::move(rows));
}

}  // namespace warpfuse::calibration
