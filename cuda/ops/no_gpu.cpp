// Stands in for the GPU's single operations in a build without nvcc.
#include "cuda/ops/gpu.h"
#include "cuda/runtime/cuda_device.h"

namespace warpfuse::ops {

std::unique_ptr<Gpu> open_gpu(int index, uintptr_t /*stream*/, bool /*waits*/) {
  open_cuda_device(index);  // throws
  return nullptr;
}

}  // namespace warpfuse::ops
