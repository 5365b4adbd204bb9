// Stands in for the CUDA back end in a build without nvcc.
#include "core/error.h"
#include "cuda/runtime/cuda_device.h"

namespace warpfuse {

std::unique_ptr<Device> open_cuda_device(int /*index*/, const CudaOptions& /*options*/) {
  fail<DeviceError>(
      "this warpfuse was built without CUDA, because nvcc was not found or CUDA was switched off. "
      "Use the device \"cpu\", or rebuild from the source folder with "
      "`WARPFUSE_CUDA=ON pip install --force-reinstall .`, which fetches nvcc");
}

}  // namespace warpfuse
