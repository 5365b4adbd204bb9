// A plan in one block of device memory: its weights, then its cache, then its scratch.
#pragma once

#include <vector>

#include "cuda/handles.h"
#include "cuda/load/scratch.h"

namespace warpfuse::cuda {

struct ResidentModel {
  DeviceMemory memory;
  std::vector<Op> ops;  // Scratch::ops holds a copy
  Scratch scratch;

  static MemoryUse measure(const Plan& plan, const BackendConfig& config);
  static ResidentModel load(const Plan& plan, const BackendConfig& config, int ctas,
                            cudaStream_t stream);
};

}  // namespace warpfuse::cuda
