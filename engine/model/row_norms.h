// How large a matrix's outputs are, for the estimates that need no data.
#pragma once

#include <vector>

#include "core/thread_pool.h"
#include "quant/matrix.h"

namespace warpfuse {

std::vector<float> read_vector(const TensorView& vector);

// The Euclidean norm of each row, once its columns are multiplied by `weights`.
std::vector<float> weighted_row_norms(const Matrix& matrix, const std::vector<float>& weights,
                                      ThreadPool& pool);

}  // namespace warpfuse
