// The GPU holds a type with subscales as its codes, and a word for each 32 columns of an output.
//
// The word has two numbers of the operands' type, into which the group's scale is folded. With
// ScaleKind::kAffine they are the scale and the weight of middle_code(). Otherwise they are the
// scales of the two subgroups. A scale is multiplied by level_divisor().
#pragma once

#include "core/dtype.h"
#include "quant/matrix.h"

namespace warpfuse::cuda {

// Both leave any other type as it is.
WeightFormat folded_format(WeightFormat format);
void read_folded_codes(const Matrix& matrix, DType dtype, CodedRows to);

}  // namespace warpfuse::cuda
