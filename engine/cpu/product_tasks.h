// How a product is cut into tasks.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"

namespace warpfuse::cpu {

// Rows that share one reading of a matrix.
inline constexpr int kProductRows = 22 * kMaxTileRows;

// Of the panels in a task with many rows, which must stay in a core's L2 cache.
inline constexpr size_t kTaskBytes = size_t{128} << 10;

// Loops that have fewer tasks than this for each thread end unevenly.
inline constexpr int kTasksPerThread = 8;

inline int panels_per_task(const PackedMatrix& matrix, int threads) {
  const auto fitting = static_cast<int>(kTaskBytes * matrix.panels() / matrix.bytes());
  return std::max(std::min(fitting, matrix.panels() / (threads * kTasksPerThread)), 1);
}

}  // namespace warpfuse::cpu
