#include "cpu/packed_matrix.h"

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <vector>

#include "cpu/packed_codes.h"
#include "quant/coded_rows.h"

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

}  // namespace

void PackedMatrix::read_row(int row, float* values) const {
  if (format.quantized()) {
    // A group at a time, since a step allocates nothing.
    uint8_t codes[kLargestGroup];
    uint8_t subscales[kLargestGroup];
    GroupScale scale;
    const CodedRows group{codes, &scale, subscales};
    for (int first = 0; first < columns; first += format.group_size) {
      unpack_group(*this, row, first, group);
      dequantize(format, group, std::min(format.group_size, columns - first), values + first);
    }
    return;
  }
  with_element_type(dtype, [&]<class Element>() {
    for (int column = 0; column < columns; ++column) {
      values[column] = widen(*address<Element>(row, column));
    }
  });
}

void PackedMatrix::read_codes(int row, CodedRows to) const {
  for (int first = 0; first < columns; first += format.group_size) {
    unpack_group(*this, row, first,
                 {to.codes + first, to.scales++, to.subscales + format.subscales(first)});
  }
}

void PackedMatrix::pack_panel(int panel, std::span<const PanelSlice> slices,
                              const Encoding& encoding) const {
  if (!format.quantized()) {
    for (const auto& [slice, row] : slices) pack_floats(slice, *this, panel * kPanelRows + row);
    return;
  }
  CodedBuffer coded(format, kPanelRows, columns);
  for (const auto& [slice, row] : slices) {
    encode(slice, encoding, coded.rows().from(row, format, columns));
  }
  pack_codes(coded.rows(), slice_panels(panel, 1));
}

void PackedMatrix::fill_panel(int panel, const Matrix& source) const {
  std::fill_n(data + panel * panel_bytes(), panel_bytes(), std::byte{0});
  const int first = panel * kPanelRows;
  const PanelSlice slice{source.slice_rows(first, std::min(kPanelRows, rows - first))};
  pack_panel(panel, {&slice, 1}, {format});
}

}  // namespace warpfuse::cpu
