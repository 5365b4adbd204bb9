// How a product is cut into tasks, and the rows that those work on.
#pragma once

#include <algorithm>

#include "core/arena.h"
#include "cpu/kernels.h"

namespace warpfuse::cpu {

// Rows that share one reading of a matrix.
inline constexpr int kProductRows = 22 * kMaxTileRows;

// Of the panels in a task with many rows, which must stay in a core's L2 cache.
inline constexpr size_t kTaskBytes = size_t{128} << 10;

// Loops that have fewer tasks than this for each thread end unevenly.
inline constexpr int kTasksPerThread = 8;

// For a loop over so many `matrices` of this shape.
inline int panels_per_task(const PackedMatrix& matrix, int threads, int matrices = 1) {
  const auto fitting = static_cast<int>(kTaskBytes * matrix.panels() / matrix.bytes());
  return std::max(std::min(fitting, matrices * matrix.panels() / (threads * kTasksPerThread)), 1);
}

// A spare cache line keeps the rows of a power-of-two width out of each other's cache sets.
inline size_t stride_for(int width) {
  return round_up(width, kPanelRows) + Arena::kAlignment / sizeof(float);
}

inline Rows allocate_rows(Arena& arena, int rows, int width) {
  return {arena.allocate<float>(rows * stride_for(width)), stride_for(width)};
}

}  // namespace warpfuse::cpu
