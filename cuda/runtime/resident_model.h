// A model and its drafter in device memory: one block with their weights and then their scratch,
// and two arrays that grow.
#pragma once

#include <memory>
#include <vector>

#include "cuda/runtime/growing_memory.h"
#include "cuda/runtime/scratch.h"

namespace warpfuse::cuda {

struct ResidentModel {
  DeviceMemory memory;
  std::unique_ptr<GrowingMemory> pool;          // of pages
  std::unique_ptr<GrowingMemory> token_tables;  // the sampler's, for each slot
  std::vector<Scratch> scratches;               // by plan
  float* exchange = nullptr;                    // as Plan::imported says

  const Scratch& scratch() const { return scratches.front(); }

  // As Backend::grow().
  int grow(int pages, int slots) const;

  static MemoryUse measure(const Plan& plan, const BackendConfig& config);
  static ResidentModel load(const Plan& plan, const BackendConfig& config, int ctas,
                            cudaStream_t stream);
};

}  // namespace warpfuse::cuda
