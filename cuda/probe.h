// Finding out what the selected GPU can do by running something on it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace warpfuse::cuda {

// Fails if this build holds no code that the GPU runs.
cudaError_t load_probe();

// Bytes per second in reading a buffer of this size.
double measure_read_bandwidth(size_t bytes, int multiprocessors);

}  // namespace warpfuse::cuda
