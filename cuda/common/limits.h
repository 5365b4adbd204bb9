// What the selected GPU has room for.
#pragma once

#include <cstddef>

namespace warpfuse::cuda {

// As far as this process may use the GPU. MPS can give it fewer multiprocessors
// than the GPU has. To try a smaller GPU's limits, WARPFUSE_MULTIPROCESSORS, WARPFUSE_SHARED_KB
// and WARPFUSE_MEMORY_MB lower these.
int count_multiprocessors();
size_t most_shared_bytes();  // of one CTA
size_t free_device_bytes();

// Never lowers the limit, which other engines in the process share.
void allow_shared_memory(const void* kernel, size_t bytes);

// How many of a kernel's CTAs a multiprocessor holds at once. Throws DeviceError if none.
int resident_ctas(const void* kernel, int threads, size_t shared_bytes);

}  // namespace warpfuse::cuda
