#include "cpu/packed_matrix.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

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

}  // namespace

float PackedMatrix::at(int row, int column) const {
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

void PackedMatrix::pack_panel(int panel, std::span<const TensorView> parts) const {
  int part_begin = 0;
  for (const TensorView& part : parts) {
    const int part_end = part_begin + static_cast<int>(part.rows);
    const int begin = std::max(part_begin, panel * kPanelRows);
    const int end = std::min(part_end, (panel + 1) * kPanelRows);
    if (begin < end) {
      const TensorView source = part.slice_rows(begin - part_begin, end - begin);
      with_element_type(source.dtype, [&]<class Source>() {
        with_element_type(
            dtype, [&]<class Target>() { interleave<Source>(source, address<Target>(begin, 0)); });
      });
    }
    part_begin = part_end;
  }
}

}  // namespace warpfuse::cpu
