// A strided view of a matrix.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace warpfuse {

// Owns nothing and may be unaligned. A vector is one row. One of the two strides is 1.
struct TensorView {
  DType dtype = DType::kF32;
  const std::byte* data = nullptr;  // null for a tensor that the model does not have
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;  // in elements
  int64_t column_stride = 1;

  static TensorView of_floats(const void* values, int64_t rows, int64_t columns) {
    return {DType::kF32, static_cast<const std::byte*>(values), rows, columns, columns};
  }

  explicit operator bool() const { return data != nullptr; }

  const std::byte* address(int64_t row, int64_t column) const {
    return data + (row * row_stride + column * column_stride) * size_of(dtype);
  }

  float at(int64_t row, int64_t column) const { return load_float(dtype, address(row, column)); }

  TensorView transposed() const { return {dtype, data, columns, rows, column_stride, row_stride}; }

  TensorView slice_rows(int64_t first, int64_t count) const {
    return {dtype, address(first, 0), count, columns, row_stride, column_stride};
  }

  TensorView slice_columns(int64_t first, int64_t count) const {
    return {dtype, address(0, first), rows, count, row_stride, column_stride};
  }
};

}  // namespace warpfuse
