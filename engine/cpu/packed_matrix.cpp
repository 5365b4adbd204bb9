#include "cpu/packed_matrix.h"

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <vector>

namespace warpfuse::cpu {
namespace {

template <class Source, class Target>
void convert_run(const std::byte* from, int64_t count, Target* to, ptrdiff_t step) {
  for (int64_t index = 0; index < count; ++index) {
    Source element;
    std::memcpy(&element, from + index * sizeof element, sizeof element);
    if constexpr (std::is_same_v<Source, Target>) {
      to[index * step] = element;
    } else {
      narrow(widen(element), to[index * step]);
    }
  }
}

// Copies at most a panel's rows to `target`, the place of the first one's first element. Lines that
// lie a power of two apart evict each other, so each is read in one go.
template <class Source, class Target>
void interleave(const TensorView source, Target* target) {
  constexpr int64_t kRun = 64;
  constexpr int64_t kColumnsAhead = 16;
  if (source.column_stride == 1) {
    for (int64_t column = 0; column < source.columns; column += kRun) {
      for (int64_t row = 0; row < source.rows; ++row) {
        convert_run<Source>(source.address(row, column), std::min(kRun, source.columns - column),
                            target + column * kPanelRows + row, kPanelRows);
      }
    }
    return;
  }
  for (int64_t column = 0; column < source.columns; ++column, target += kPanelRows) {
    const int64_t later = std::min(column + kColumnsAhead, source.columns - 1);
    for (const int64_t row : {int64_t{0}, source.rows / 2, source.rows - 1}) {
      __builtin_prefetch(source.address(row, later));
    }
    convert_run<Source>(source.address(0, column), source.rows, target, 1);
  }
}

void pack_floats(const Matrix& slice, const PackedMatrix& matrix, int first_row) {
  TensorView source = slice.floats();
  std::vector<float> dequantized;
  if (!source) {
    dequantized.resize(static_cast<size_t>(slice.rows()) * matrix.columns);
    slice.read_floats(dequantized.data());
    source = TensorView::of_floats(dequantized.data(), slice.rows(), matrix.columns);
  }
  with_element_type(source.dtype, [&]<class Source>() {
    with_element_type(matrix.dtype, [&]<class Target>() {
      interleave<Source>(source, matrix.address<Target>(first_row, 0));
    });
  });
}

// `source` has a whole panel's rows.
void pack_codes(const CodedRows source, const PackedMatrix& matrix, int panel) {
  const QuantType type = matrix.format.type;
  const size_t columns = matrix.columns;
  for (int column = 0; column < matrix.columns; ++column) {
    const uint8_t* code = source.codes + column;
    if (!lies_in_words(type)) {
      auto* bytes = matrix.codes_at<uint8_t>(panel, column);
      for (int row = 0; row < kPanelRows; ++row) bytes[row] = code[row * columns];
    } else {
      auto* words = matrix.codes_at<uint32_t>(panel, column - column % columns_per_word(type));
      const int shift = shift_in_word(type, column);
      for (int row = 0; row < kPanelRows; ++row)
        words[row] |= uint32_t{code[row * columns]} << shift;
    }
  }
  const int groups = matrix.format.groups(matrix.columns);
  for (int group = 0; group < groups; ++group) {
    GroupScale* scales = matrix.scales_at(panel, group * matrix.format.group_size);
    for (int row = 0; row < kPanelRows; ++row) scales[row] = source.scales[row * groups + group];
  }
}

// Of the row whose first byte or word in a group is at `first`.
template <QuantType kType>
uint8_t code_in_group(const std::byte* first, int column) {
  static_assert(kMaxWordColumns % columns_per_word(kType) == 0);
  if (!lies_in_words(kType)) return static_cast<uint8_t>(first[column * kPanelRows]);
  const auto* words = reinterpret_cast<const uint32_t*>(first);
  const uint32_t word = words[column / columns_per_word(kType) * kPanelRows];
  return word >> shift_in_word(kType, column) & ((1U << bits_of(kType)) - 1);
}

// Calls visit(the type, column, code, its group's scale) along a row.
template <QuantType kType, class Visitor>
void visit_codes(const PackedMatrix& matrix, int row, const Visitor& visit) {
  const int panel = row / kPanelRows;
  const int place = row % kPanelRows;
  const size_t offset = place * (lies_in_words(kType) ? sizeof(uint32_t) : sizeof(uint8_t));
  for (int start = 0; start < matrix.columns; start += matrix.format.group_size) {
    const GroupScale scale = matrix.scales_at(panel, start)[place];
    const std::byte* first = matrix.codes_at<std::byte>(panel, start) + offset;
    const int count = std::min(matrix.format.group_size, matrix.columns - start);
    for (int column = 0; column < count; ++column) {
      visit(kType, start + column, code_in_group<kType>(first, column), scale);
    }
  }
}

template <class Visitor>
void for_each_code(const PackedMatrix& matrix, int row, const Visitor& visit) {
  with_quant_type(matrix.format.type, [&]<QuantType kType>() {
    if constexpr (kType != QuantType::kNone && traits_of(kType).scales == ScaleKind::kGroup)
      visit_codes<kType>(matrix, row, visit);
  });
}

}  // namespace

void PackedMatrix::read_row(int row, float* values) const {
  if (format.quantized()) {
    return for_each_code(*this, row,
                         [&](QuantType type, int column, uint8_t code, GroupScale scale) {
                           values[column] = weight_of(type, code, scale);
                         });
  }
  with_element_type(dtype, [&]<class Element>() {
    for (int column = 0; column < columns; ++column) {
      values[column] = widen(*address<Element>(row, column));
    }
  });
}

void PackedMatrix::read_codes(int row, CodedRows to) const {
  for_each_code(*this, row, [&](QuantType /*type*/, int column, uint8_t code, GroupScale scale) {
    to.codes[column] = code;
    to.scales[column / format.group_size] = scale;
  });
}

void PackedMatrix::pack_panel(int panel, std::span<const PanelSlice> slices,
                              const Encoding& encoding) const {
  if (!format.quantized()) {
    for (const auto& [slice, row] : slices) pack_floats(slice, *this, panel * kPanelRows + row);
    return;
  }
  const size_t width = columns;
  const size_t groups = format.groups(columns);
  std::vector<uint8_t> row_codes(kPanelRows * width);
  std::vector<GroupScale> row_scales(kPanelRows * groups);
  for (const auto& [slice, row] : slices) {
    encode(slice, encoding, {&row_codes[row * width], &row_scales[row * groups]});
  }
  pack_codes({row_codes.data(), row_scales.data()}, *this, panel);
}

void PackedMatrix::fill_panel(int panel, const Matrix& source) const {
  std::fill_n(data + panel * panel_bytes(), panel_bytes(), std::byte{0});
  const int first = panel * kPanelRows;
  const PanelSlice slice{source.slice_rows(first, std::min(kPanelRows, rows - first))};
  pack_panel(panel, {&slice, 1}, {format});
}

}  // namespace warpfuse::cpu
