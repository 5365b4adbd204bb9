// A plan in device memory: one block with its weights and then its scratch, and its KV pool.
#pragma once

#include <memory>

#include "cuda/runtime/kv_pool.h"
#include "cuda/runtime/scratch.h"

namespace warpfuse::cuda {

struct ResidentModel {
  DeviceMemory memory;
  std::unique_ptr<KvPool> pool;
  Scratch scratch;

  static MemoryUse measure(const Plan& plan, const BackendConfig& config);
  static ResidentModel load(const Plan& plan, const BackendConfig& config, int ctas,
                            cudaStream_t stream);
};

}  // namespace warpfuse::cuda
