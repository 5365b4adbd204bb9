// A plan in device memory: one block with its weights and then its scratch, and two arrays that
// grow.
#pragma once

#include <memory>

#include "cuda/runtime/growing_memory.h"
#include "cuda/runtime/scratch.h"

namespace warpfuse::cuda {

struct ResidentModel {
  DeviceMemory memory;
  std::unique_ptr<GrowingMemory> pool;          // of pages
  std::unique_ptr<GrowingMemory> token_tables;  // the sampler's, for each slot
  Scratch scratch;

  // As Backend::grow().
  int grow(int pages, int slots) const;

  static MemoryUse measure(const Plan& plan, const BackendConfig& config);
  static ResidentModel load(const Plan& plan, const BackendConfig& config, int ctas,
                            cudaStream_t stream);
};

}  // namespace warpfuse::cuda
