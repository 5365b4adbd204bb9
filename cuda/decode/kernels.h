// The instantiations of the decode kernel.
#pragma once

#include "cuda/decode/schedule.h"

namespace warpfuse::cuda {

// After the workers come a helper that depends on the form, the loader and the watchdog.
inline constexpr int kLoaderWarp = kWorkerWarps + 1;
inline constexpr int kWatchdogWarp = kWorkerWarps + 2;
inline constexpr int kSoloThreads = (kWatchdogWarp + 1) * 32;

// An idle warp makes those three a warpgroup, which on Hopper passes registers to the workers. That
// would cost the solo form 1%.
inline constexpr int kBatchThreads = kSoloThreads + 32;

const void* solo_kernel(DType precision, const CacheLayout& cache);
const void* batch_kernel(DType precision, int slabs, int rows);

}  // namespace warpfuse::cuda
