// One range of addresses for an array, of which the first units have memory.
#pragma once

#include "cuda/common/handles.h"

namespace warpfuse::cuda {

// The memory starts as zeros.
class GrowingMemory {
 public:
  // If `committed`, all `limit` units have memory at once.
  GrowingMemory(size_t unit_bytes, int limit, bool committed, cudaStream_t stream);
  GrowingMemory(const GrowingMemory&) = delete;
  GrowingMemory& operator=(const GrowingMemory&) = delete;
  ~GrowingMemory();

  std::byte* data() const { return data_; }

  // As Backend::grow().
  int grow(int units);

 private:
  bool map_up_to(size_t bytes);

  const size_t unit_bytes_;
  const int limit_;
  const cudaStream_t stream_;
  DeviceMemory whole_;  // if it is committed; otherwise it is mapped piece by piece
  std::byte* data_ = nullptr;
  CUmemAllocationProp memory_kind_{};
  size_t granularity_ = 1;
  size_t reserved_ = 0;
  size_t mapped_ = 0;
};

}  // namespace warpfuse::cuda
