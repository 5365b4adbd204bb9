// The instantiations of the decode kernel.
#pragma once

#include "cuda/decode/schedule.h"

namespace warpfuse::cuda {

inline constexpr int kSoloThreads = kWorkerThreads + 32;       // and the loader
inline constexpr int kBatchThreads = kWorkerThreads + 2 * 32;  // and the loader and the courier

const void* solo_kernel(DType precision, int slabs);
const void* batch_kernel(DType precision, int slabs, int rows);

}  // namespace warpfuse::cuda
