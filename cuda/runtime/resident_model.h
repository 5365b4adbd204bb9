// A plan in one block of device memory: its weights, then its cache, then its scratch.
#pragma once

#include "cuda/common/handles.h"
#include "cuda/runtime/scratch.h"

namespace warpfuse::cuda {

struct ResidentModel {
  DeviceMemory memory;
  Scratch scratch;

  static MemoryUse measure(const Plan& plan, const BackendConfig& config);
  static ResidentModel load(const Plan& plan, const BackendConfig& config, int ctas,
                            cudaStream_t stream);
};

}  // namespace warpfuse::cuda
