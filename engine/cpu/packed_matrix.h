// The layout of every matrix that the CPU kernels multiply by: weights, keys and values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/math.h"
#include "core/tensor.h"

namespace warpfuse::cpu {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Calls visit.operator()<Element>() with float, Half or BFloat16.
template <class Visitor>
decltype(auto) with_element_type(DType dtype, const Visitor& visit) {
  if (dtype == DType::kF32) return visit.template operator()<float>();
  if (dtype == DType::kF16) return visit.template operator()<Half>();
  return visit.template operator()<BFloat16>();
}

inline constexpr int kPanelRows = 16;

// A view of [rows, columns], stored as [panel, column, row within the panel]. A vector's lanes then
// hold different outputs, so no sum crosses lanes and its order is that of the columns alone.
struct PackedMatrix {
  DType dtype = DType::kF32;
  int rows = 0;
  int columns = 0;
  std::byte* data = nullptr;

  int padded_rows() const { return round_up(rows, kPanelRows); }
  size_t bytes() const { return size_of(dtype) * padded_rows() * columns; }

  template <class Element>
  Element* address(size_t row, size_t column) const {
    return reinterpret_cast<Element*>(data) + (row / kPanelRows * columns + column) * kPanelRows +
           row % kPanelRows;
  }

  float at(int row, int column) const;
  void read_row(int row, float* values) const;
  void read_column(int column, float* values) const;
  void write_row(int row, const float* values) const;
  void write_column(int column, const float* values) const;

  // Fills one panel from `parts`, whose rows are stacked.
  void pack_panel(int panel, std::span<const TensorView> parts) const;
};

}  // namespace warpfuse::cpu
