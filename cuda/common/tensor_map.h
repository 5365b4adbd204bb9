// Describing a tensor in device memory to TMA.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace warpfuse::cuda {

// Three or four axes, the innermost first.
struct TensorShape {
  const void* data;
  std::array<uint64_t, 4> sizes;    // in elements
  std::array<uint64_t, 3> strides;  // of the outer ones, in bytes: multiples of 16
  std::array<uint32_t, 4> box;      // that one copy takes

  int axes() const { return sizes[3] == 0 ? 3 : 4; }
};

// Of 16-bit elements. A box is 128 bytes wide, and lands as swizzled blocks.
CUtensorMap map_swizzled(const TensorShape& shape);

// Of 64-bit elements, which land as they are.
CUtensorMap map_plain(const TensorShape& shape);

}  // namespace warpfuse::cuda
