// The instantiations of the decode kernel.
#pragma once

#include "cuda/decode/schedule.h"

namespace warpfuse::cuda {

// After the workers come a helper that depends on the form, the loader and the watchdog.
inline constexpr int kHelperWarp = kWorkerWarps;
inline constexpr int kLoaderWarp = kWorkerWarps + 1;
inline constexpr int kWatchdogWarp = kWorkerWarps + 2;
inline constexpr int kDecodeThreads = (kWatchdogWarp + 1) * 32;

const void* solo_kernel(DType precision, int slabs);
const void* batch_kernel(DType precision, int slabs, int rows);

}  // namespace warpfuse::cuda
