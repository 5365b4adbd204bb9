// Finding out what the selected GPU can do by running something on it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace warpfuse::cuda {

// Fails if this build holds no code that the GPU runs. Sets `target` to the one that the code was
// written for, such as 80 or 90.
cudaError_t load_probe(int& target);

// On a GPU whose probe has loaded.
bool has_sm75_kernels();

// Bytes per second in reading a buffer of this size.
double measure_read_bandwidth(size_t bytes, int multiprocessors);

}  // namespace warpfuse::cuda
