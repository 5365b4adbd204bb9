// From a plan's stages to ops.
#pragma once

#include <vector>

#include "core/arena.h"
#include "cuda/load/uploader.h"
#include "cuda/pass/pass.h"
#include "model/backend.h"

namespace warpfuse::cuda {

// The arenas' memory starts as zeros.
struct LoweringTarget {
  Arena& weights;
  Arena& cache;
  Uploader* uploader;  // null to lay the memory out without filling it
  int ctas;
};

CacheLayout cache_layout(const Dimensions& dimensions, const BackendConfig& config);

// Every stage but Sample, not yet wired to buffers. The last op is the head.
std::vector<PrefillOp> lower(const Plan& plan, const BackendConfig& config,
                             const LoweringTarget& target);

}  // namespace warpfuse::cuda
