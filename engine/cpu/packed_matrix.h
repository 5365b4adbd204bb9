// The layout of every matrix that the CPU kernels multiply by: weights, keys and values.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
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
// Of the cache only. Infinities saturate, but a NaN stays one, so that it reaches the logits.
struct E4m3 {
  static constexpr uint8_t kNan = 0x7f;  // with either sign

  uint8_t bits;
};

inline float widen(float element) { return element; }
inline float widen(Half element) { return f16_to_float(element.bits); }
inline float widen(BFloat16 element) { return bf16_to_float(element.bits); }
inline float widen(E4m3 element) {
  return (element.bits & E4m3::kNan) == E4m3::kNan ? NAN : e4m3_to_float(element.bits);
}

inline void narrow(float value, float& element) { element = value; }
inline void narrow(float value, Half& element) { element.bits = float_to_f16(value); }
inline void narrow(float value, BFloat16& element) { element.bits = float_to_bf16(value); }
inline void narrow(float value, E4m3& element) {
  element.bits = std::isnan(value) ? E4m3::kNan : float_to_e4m3(value);
}

// Calls visit.operator()<Element>() with float, Half or BFloat16.
template <class Visitor>
decltype(auto) with_element_type(DType dtype, const Visitor& visit) {
  switch (dtype) {
    case DType::kF32:
      return visit.template operator()<float>();
    case DType::kF16:
      return visit.template operator()<Half>();
    case DType::kBF16:
      return visit.template operator()<BFloat16>();
  }
  __builtin_unreachable();
}

inline constexpr int kPanelRows = 32;

// Integer codes lie in 32-bit words, each with consecutive columns of one row. The even ones fill
// its low half and the odd ones its high half, so a shift and a mask leave two neighbours as 16-bit
// numbers, which is what a dot-product instruction takes.
constexpr int columns_per_word(QuantType type) { return 32 / bits_of(type); }
constexpr int shift_in_word(QuantType type, int column) {
  return column % 2 * 16 + column % columns_per_word(type) / 2 * bits_of(type);
}

// The most columns in a word of any type, to a multiple of which a row is padded.
inline constexpr int kMaxWordColumns = 8;

// Other codes lie a byte each, as plain elements do.
constexpr bool lies_in_words(QuantType type) {
  switch (traits_of(type).kind) {
    case CodeKind::kInteger:
    case CodeKind::kE2m1:
      return true;
    case CodeKind::kNone:
    case CodeKind::kE4m3:
      return false;
  }
  __builtin_unreachable();
}

// Plain elements in the order of a PackedMatrix.
template <class Element>
struct Panels {
  Element* data;
  int columns;

  Element* address(size_t row, size_t column) const {
    return data + (row / kPanelRows * columns + column) * kPanelRows + row % kPanelRows;
  }

  // `row` is the first of a panel.
  Panels from(size_t row, size_t column) const { return {address(row, column), columns}; }
};

// Rows of a source, and where the first of them goes in a panel.
struct PanelSlice {
  Matrix rows;
  int first_row = 0;
};

// A view of [rows, columns], stored as [panel, column or word, row within the panel]. A vector's
// lanes then hold different outputs, so no sum crosses lanes and its order is that of the columns
// alone. The scales of a group lie ahead of its codes, so a product reads one stream of memory.
struct PackedMatrix {
  DType dtype = DType::kF32;  // of the elements, unless they are codes
  int rows = 0;
  int columns = 0;
  std::byte* data = nullptr;
  WeightFormat format;

  int panels() const { return ceil_div(rows, kPanelRows); }
  size_t bytes() const { return panels() * panel_bytes(); }

  PackedMatrix slice_panels(int first, int count) const {
    return {dtype, std::min(count * kPanelRows, rows - first * kPanelRows), columns,
            data + first * panel_bytes(), format};
  }

  // Only for a matrix that is not quantised.
  template <class Element>
  Element* address(size_t row, size_t column) const {
    return Panels<Element>{reinterpret_cast<Element*>(data), columns}.address(row, column);
  }

  // Only for a quantised one. Integer codes are found by the first column of their word.
  GroupScale* scales_at(size_t panel, int column) const {
    const size_t group = column >> std::countr_zero(static_cast<unsigned>(format.group_size));
    return reinterpret_cast<GroupScale*>(data + panel * panel_bytes() +
                                         group * (kScaleBytes + code_bytes(format.group_size)));
  }
  template <class Unit>
  Unit* codes_at(size_t panel, int column) const {
    auto* codes = reinterpret_cast<std::byte*>(scales_at(panel, column) + kPanelRows);
    return reinterpret_cast<Unit*>(codes + code_bytes(column & (format.group_size - 1)));
  }

  void read_row(int row, float* values) const;
  void read_codes(int row, CodedRows to) const;  // only of a quantised matrix

  // Fills one panel of memory that was zero. Rows that no slice covers stay zero.
  void pack_panel(int panel, std::span<const PanelSlice> slices, const Encoding& encoding) const;
  // The same from a source with this matrix's rows, and whatever the memory held.
  void fill_panel(int panel, const Matrix& source) const;

 private:
  static constexpr size_t kScaleBytes = kPanelRows * sizeof(GroupScale);

  size_t code_bytes(size_t count) const { return count * kPanelRows / 8 * bits_of(format.type); }

  size_t panel_bytes() const {
    if (!format.quantized()) return static_cast<size_t>(columns) * kPanelRows / 8 * bits_of(dtype);
    return format.groups(columns) * kScaleBytes + code_bytes(round_up(columns, kMaxWordColumns));
  }
};

}  // namespace warpfuse::cpu
