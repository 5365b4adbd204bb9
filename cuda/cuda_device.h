// The CUDA back end's front door. A build without CUDA links a stand-in that says why it has none.
#pragma once

#include <memory>

#include "model/backend.h"

namespace warpfuse {

// Throws DeviceError with what was found and what is needed.
std::unique_ptr<Device> open_cuda_device(int index);

// Whether the machine has an NVIDIA GPU, usable or not. Does not start CUDA.
bool nvidia_gpu_present();

}  // namespace warpfuse
