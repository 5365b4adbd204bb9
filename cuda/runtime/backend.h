// The CUDA Backend: turns a Batch into launches on one stream.
#pragma once

#include <memory>

#include "cuda/runtime/cuda_device.h"

namespace warpfuse::cuda {

// `options` has its defaults resolved, and GPU `index` is selected.
std::unique_ptr<Backend> load_backend(const Plan& plan, const BackendConfig& config, int index,
                                      const CudaOptions& options);

}  // namespace warpfuse::cuda
