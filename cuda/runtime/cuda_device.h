// The CUDA back end's front door. A build without CUDA links a stand-in that says why it has none.
#pragma once

#include <cstddef>
#include <memory>

#include "model/backend.h"

namespace warpfuse {

// How kernels are launched. None of it changes a result.
struct CudaOptions {
  int multiprocessors = 0;  // use no more than these; 0 is all
  size_t shared_bytes = 0;  // of one CTA; 0 is all that the GPU offers
  bool launch_per_stage = false;
  double spin_seconds = 10;  // a kernel stops waiting after about this long

  // Reads WARPFUSE_LAUNCH_PER_STAGE and WARPFUSE_SPIN_SECONDS, for profilers and sanitizers.
  static CudaOptions from_environment();
};

// Throws DeviceError with what was found and what is needed.
std::unique_ptr<Device> open_cuda_device(
    int index, const CudaOptions& options = CudaOptions::from_environment());

// Whether the machine has an NVIDIA GPU, usable or not. Does not start CUDA.
bool nvidia_gpu_present();

}  // namespace warpfuse
