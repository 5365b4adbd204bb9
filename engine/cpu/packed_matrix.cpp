#include "cpu/packed_matrix.h"

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <vector>

namespace warpfuse::cpu {
namespace {

float widen(float element) { return element; }
float widen(Half element) { return f16_to_float(element.bits); }
float widen(BFloat16 element) { return bf16_to_float(element.bits); }

void store(float value, float& element) { element = value; }
void store(float value, Half& element) { element.bits = float_to_f16(value); }
void store(float value, BFloat16& element) { element.bits = float_to_bf16(value); }

// Copies at most a panel's rows to `target`, the place of the first one's first element.
template <class Source, class Target>
void interleave(const TensorView source, Target* target) {
  for (int64_t column = 0; column < source.columns; ++column, target += kPanelRows) {
    const std::byte* first = source.address(0, column);
    for (int64_t row = 0; row < source.rows; ++row) {
      Source element;
      std::memcpy(&element, first + row * source.row_stride * sizeof element, sizeof element);
      if constexpr (std::is_same_v<Source, Target>) {
        target[row] = element;
      } else {
        store(widen(element), target[row]);
      }
    }
  }
}

// Calls visit(slice, row) for what each part has in a panel. `row` counts from the panel's first.
template <class Visitor>
void for_each_slice(int panel, std::span<const Matrix> parts, const Visitor& visit) {
  int start = -panel * kPanelRows;
  for (const Matrix& part : parts) {
    const int begin = std::max(start, 0);
    const int end = std::min(start + part.rows(), kPanelRows);
    if (begin < end) visit(part.slice_rows(begin - start, end - begin), begin);
    start += part.rows();
  }
}

void pack_floats(const Matrix& slice, const PackedMatrix& matrix, int first_row) {
  TensorView source = slice.floats();
  std::vector<float> widened;
  if (!source) {
    widened.resize(static_cast<size_t>(slice.rows()) * matrix.columns);
    slice.read_floats(widened.data());
    source = {DType::kF32, reinterpret_cast<std::byte*>(widened.data()), slice.rows(),
              matrix.columns, matrix.columns};
  }
  with_element_type(source.dtype, [&]<class Source>() {
    with_element_type(matrix.dtype, [&]<class Target>() {
      interleave<Source>(source, matrix.address<Target>(first_row, 0));
    });
  });
}

// `source` has a whole panel's rows.
void pack_codes(const CodedRows source, const PackedMatrix& matrix, int panel) {
  const size_t columns = matrix.columns;
  const size_t bytes = column_bytes(matrix.format.codes);
  uint8_t* codes = matrix.codes_at(panel, 0);
  for (size_t column = 0; column < columns; ++column) {
    for (size_t row = 0; row < bytes; ++row) {
      const uint8_t* code = source.codes + row * columns + column;
      *codes++ = bytes == kPanelRows ? *code : *code | code[bytes * columns] << 4;
    }
  }
  const size_t groups = matrix.format.groups(matrix.columns);
  GroupScale* scales = matrix.scales_at(panel, 0);
  for (size_t group = 0; group < groups; ++group) {
    for (size_t row = 0; row < kPanelRows; ++row) *scales++ = source.scales[row * groups + group];
  }
}

// `row` is within the panel whose column `codes` is.
uint8_t code_of(Codes kind, const uint8_t* codes, int row) {
  constexpr int kHalf = kPanelRows / 2;
  if (kind != Codes::kInt4) return codes[row];
  return row < kHalf ? codes[row] & 0xf : codes[row - kHalf] >> 4;
}

}  // namespace

float PackedMatrix::at(int row, int column) const {
  if (format.quantized()) {
    const int panel = row / kPanelRows;
    const uint8_t code = code_of(format.codes, codes_at(panel, column), row % kPanelRows);
    return weight_of(format.codes, code, scales_at(panel, column)[row % kPanelRows]);
  }
  return with_element_type(dtype,
                           [&]<class Element>() { return widen(*address<Element>(row, column)); });
}

void PackedMatrix::read_row(int row, float* values) const {
  with_element_type(dtype, [&]<class Element>() {
    for (int column = 0; column < columns; ++column) {
      values[column] = widen(*address<Element>(row, column));
    }
  });
}

void PackedMatrix::read_column(int column, float* values) const {
  with_element_type(dtype, [&]<class Element>() {
    for (int row = 0; row < rows; ++row) values[row] = widen(*address<Element>(row, column));
  });
}

void PackedMatrix::write_row(int row, const float* values) const {
  with_element_type(dtype, [&]<class Element>() {
    for (int column = 0; column < columns; ++column) {
      store(values[column], *address<Element>(row, column));
    }
  });
}

void PackedMatrix::write_column(int column, const float* values) const {
  with_element_type(dtype, [&]<class Element>() {
    for (int row = 0; row < rows; ++row) store(values[row], *address<Element>(row, column));
  });
}

void PackedMatrix::pack_panel(int panel, std::span<const Matrix> parts,
                              const Encoding& encoding) const {
  if (!format.quantized()) {
    return for_each_slice(panel, parts, [&](const Matrix& slice, int row) {
      pack_floats(slice, *this, panel * kPanelRows + row);
    });
  }
  // Rows that only pad the panel keep a scale of zero.
  const size_t groups = format.groups(columns);
  std::vector<uint8_t> row_codes(size_t{kPanelRows} * columns);
  std::vector<GroupScale> row_scales(kPanelRows * groups);
  for_each_slice(panel, parts, [&](const Matrix& slice, size_t row) {
    encode(slice, encoding, {&row_codes[row * columns], &row_scales[row * groups]});
  });
  pack_codes({row_codes.data(), row_scales.data()}, *this, panel);
}

}  // namespace warpfuse::cpu
