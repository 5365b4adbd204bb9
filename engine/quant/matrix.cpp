#include "quant/matrix.h"

#include <cstring>

namespace warpfuse {
namespace {

// Follows the tensor's memory, which is much quicker for one that is transposed.
template <class Element, class Widen>
void widen_all(const TensorView& tensor, float* to, Widen widen) {
  const bool by_column = tensor.column_stride != 1;
  const TensorView lines = by_column ? tensor.transposed() : tensor;
  const int64_t step = by_column ? tensor.columns : 1;
  for (int64_t line = 0; line < lines.rows; ++line) {
    const std::byte* from = lines.address(line, 0);
    float* first = to + (by_column ? line : line * tensor.columns);
    for (int64_t index = 0; index < lines.columns; ++index) {
      Element element;
      std::memcpy(&element, from + index * sizeof element, sizeof element);
      first[index * step] = widen(element);
    }
  }
}

}  // namespace

Matrix::Matrix(const TensorView& floats) : floats_(floats), rows_(static_cast<int>(floats.rows)) {}

Matrix::Matrix(std::shared_ptr<const StoredCodes> codes)
    : codes_(std::move(codes)), rows_(codes_->header().rows) {}

int Matrix::columns() const {
  return codes_ ? codes_->header().columns : static_cast<int>(floats_.columns);
}

Matrix Matrix::slice_rows(int first, int count) const {
  if (!codes_) return floats_.slice_rows(first, count);
  Matrix slice = *this;
  slice.first_row_ += first;
  slice.rows_ = count;
  return slice;
}

WeightFormat Matrix::format() const { return codes_ ? codes_->header().format : WeightFormat{}; }

std::span<const int32_t> Matrix::input_order() const {
  if (!codes_) return {};
  return codes_->header().input_order;
}

void Matrix::read_codes(CodedRows to) const { codes_->read(first_row_, rows_, to); }

void Matrix::read_floats(float* to) const {
  if (!codes_) {
    if (floats_.dtype == DType::kF32)
      return widen_all<float>(floats_, to, [](float x) { return x; });
    return widen_all<uint16_t>(floats_, to,
                               floats_.dtype == DType::kF16 ? f16_to_float : bf16_to_float);
  }
  const auto& [all_rows, columns, format, order] = codes_->header();
  const size_t groups = format.groups(columns);
  std::vector<uint8_t> codes(static_cast<size_t>(rows_) * columns);
  std::vector<GroupScale> scales(rows_ * groups);
  read_codes({codes.data(), scales.data()});
  for (size_t row = 0; row < static_cast<size_t>(rows_); ++row) {
    for (int column = 0; column < columns; ++column) {
      to[row * columns + (order.empty() ? column : order[column])] =
          weight_of(format.codes, codes[row * columns + column],
                    scales[row * groups + column / format.group_size]);
    }
  }
}

}  // namespace warpfuse
