// How a back end is to hold a matrix, and the conversion to that on the host.
#pragma once

#include <algorithm>
#include <vector>

#include "quant/matrix.h"

namespace warpfuse {

// Empty vectors change nothing.
struct Encoding {
  WeightFormat format;  // if not quantised, the back end's floating-point type
  // As in StoredCodes. Whoever multiplies gathers the inputs in this order, after their norm.
  // Values that are quantised per channel are put in this order first.
  std::vector<int32_t> input_order;
  // Multiply the columns before they are quantised. The plan has divided the inputs by them.
  std::vector<float> column_scales;
  // What an error in each scaled column costs.
  std::vector<float> importance;

  // Whether a matrix's stored codes are already the result. If not, its values are quantised.
  bool keeps(const Matrix& matrix) const {
    return format.quantized() && format.includes(matrix.format()) && column_scales.empty() &&
           std::ranges::equal(matrix.input_order(), input_order);
  }

  // The column scales or the importance, with ones if it is empty, and zeros up to a whole group.
  std::vector<float> padded(std::vector<float> per_column, int columns) const;
};

// Needs a quantised format. It allocates, so pass a slice of some tens of rows.
void encode(const Matrix& matrix, const Encoding& encoding, CodedRows to);

}  // namespace warpfuse
