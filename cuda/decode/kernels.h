// The instantiations of the decode kernel.
#pragma once

#include "cuda/decode/schedule.h"

namespace warpfuse::cuda {

// After the workers come a helper that depends on the form, the loader, the watchdog and an idle
// warp. They make up a warpgroup, which on Hopper passes some of its registers to the workers.
inline constexpr int kHelperWarp = kWorkerWarps;
inline constexpr int kLoaderWarp = kWorkerWarps + 1;
inline constexpr int kWatchdogWarp = kWorkerWarps + 2;
inline constexpr int kDecodeThreads = (kWorkerWarps + 4) * 32;

const void* solo_kernel(DType precision, int slabs);
const void* batch_kernel(DType precision, int slabs, int rows);

}  // namespace warpfuse::cuda
