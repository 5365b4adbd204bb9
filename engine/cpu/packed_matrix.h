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

// FP8 codes lie a byte each, as plain elements do. Others lie in 32-bit words, with consecutive
// columns of one row. The even ones run through the words' low halves and the odd ones through
// their high halves, so a shift and a mask leave two neighbours as 16-bit numbers, which is what a
// dot-product instruction takes. A code of 5 or 6 bits may go on in the next word.
inline constexpr int kHalfWordBits = 16;

constexpr bool lies_in_words(QuantType type) { return traits_of(type).kind != CodeKind::kE4m3; }

struct BitPlace {
  int word;
  int shift;  // within a half
};

constexpr BitPlace place_of(QuantType type, int column) {
  const int bit = column / 2 * bits_of(type);
  return {bit / kHalfWordBits, bit % kHalfWordBits};
}

inline constexpr int kPlainBlockColumns = 8;

// Columns whose codes fill whole words, and share any subscales. A row is padded to whole blocks.
constexpr int block_columns(QuantType type) {
  const QuantTraits traits = traits_of(type);
  if (traits.subgroup > 0) return traits.subgroup;
  return traits.scales == ScaleKind::kGroup ? kPlainBlockColumns : kSmallestGroup;
}

// Of a panel, in bytes.
constexpr size_t group_scale_bytes(QuantType type) {
  return static_cast<size_t>(kPanelRows) * traits_of(type).group_scale_bytes();
}
constexpr size_t subscale_bytes(QuantType type) {  // of a block
  return static_cast<size_t>(kPanelRows) * traits_of(type).subscales();
}
constexpr size_t column_bytes(QuantType type) {  // with its share of the subscales
  return static_cast<size_t>(kPanelRows) * bits_of(type) / 8 +
         subscale_bytes(type) / block_columns(type);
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
// alone. The scales of a group lie ahead of its blocks, and a block's subscales ahead of its codes,
// so a product reads one stream of memory. Where a row has two of either, as with
// ScaleKind::kAffine, all rows' first ones come before their second ones.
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

  // In the first panel of a quantised one. Codes that lie in words are found by the first column of
  // their block. Knowing the type, a kernel spends only a few instructions here.
  template <QuantType kType, class Scale = GroupScale>
  Scale* scales_at(int column) const {
    constexpr size_t kScaleBytes = group_scale_bytes(kType);
    constexpr size_t kColumnBytes = column_bytes(kType);
    const size_t group = column >> std::countr_zero(static_cast<unsigned>(format.group_size));
    return reinterpret_cast<Scale*>(data +
                                    group * (kScaleBytes + format.group_size * kColumnBytes));
  }
  template <QuantType kType, class Unit>
  Unit* block_at(int column) const {
    constexpr size_t kScaleBytes = group_scale_bytes(kType);
    constexpr size_t kColumnBytes = column_bytes(kType);
    return reinterpret_cast<Unit*>(scales_at<kType, std::byte>(column) + kScaleBytes +
                                   (column & (format.group_size - 1)) * kColumnBytes);
  }

  void read_row(int row, float* values) const;
  void read_codes(int row, CodedRows to) const;  // only of a quantised matrix

  // Fills one panel of memory that was zero. Rows that no slice covers stay zero.
  void pack_panel(int panel, std::span<const PanelSlice> slices, const Encoding& encoding) const;
  // The same from a source with this matrix's rows, and whatever the memory held.
  void fill_panel(int panel, const Matrix& source) const;

 private:
  size_t panel_bytes() const {
    if (!format.quantized()) return static_cast<size_t>(columns) * kPanelRows / 8 * bits_of(dtype);
    return format.groups(columns) * group_scale_bytes(format.type) +
           round_up(columns, block_columns(format.type)) * column_bytes(format.type);
  }
};

}  // namespace warpfuse::cpu
