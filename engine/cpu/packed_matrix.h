// The layout of every matrix that the CPU kernels multiply by: weights, keys and values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/math.h"
#include "quant/encoding.h"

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

constexpr int column_bytes(Codes codes) { return kPanelRows * bits_of(codes) / 8; }

// A view of [rows, columns], stored as [panel, column, row within the panel]. A vector's lanes then
// hold different outputs, so no sum crosses lanes and its order is that of the columns alone.
struct PackedMatrix {
  DType dtype = DType::kF32;  // of the elements, unless they are codes
  int rows = 0;
  int columns = 0;
  std::byte* data = nullptr;
  WeightFormat format;
  GroupScale* scales = nullptr;  // [panel, group, row within the panel]

  int padded_rows() const { return round_up(rows, kPanelRows); }
  size_t bytes() const {
    const size_t bits = format.quantized() ? bits_of(format.codes) : bits_of(dtype);
    return bits * padded_rows() / 8 * columns;
  }
  size_t scale_count() const {
    return format.quantized() ? static_cast<size_t>(padded_rows()) * format.groups(columns) : 0;
  }

  template <class Element>
  Element* address(size_t row, size_t column) const {
    return reinterpret_cast<Element*>(data) + (row / kPanelRows * columns + column) * kPanelRows +
           row % kPanelRows;
  }

  // The codes of one column of a panel, and their scales. In INT4, byte i has row i in its low half
  // and row i + 8 in its high half.
  uint8_t* codes_at(size_t panel, size_t column) const {
    return reinterpret_cast<uint8_t*>(data) +
           (panel * columns + column) * column_bytes(format.codes);
  }
  GroupScale* scales_at(size_t panel, int column) const {
    return scales + (panel * format.groups(columns) + column / format.group_size) * kPanelRows;
  }

  float at(int row, int column) const;

  // Only for a matrix that is not quantised.
  void read_row(int row, float* values) const;
  void read_column(int column, float* values) const;
  void write_row(int row, const float* values) const;
  void write_column(int column, const float* values) const;

  // Fills one panel from `parts`, whose rows are stacked.
  void pack_panel(int panel, std::span<const Matrix> parts, const Encoding& encoding) const;
};

}  // namespace warpfuse::cpu
