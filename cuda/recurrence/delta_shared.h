// The shared memory of the recurrent form of the delta rule.
#pragma once

#include <vector_types.h>

#include "cuda/common/delta_state.h"

namespace warpfuse::cuda {

inline constexpr int kDeltaWarps = 8;
inline constexpr int kDeltaThreads = 32 * kDeltaWarps;

struct DeltaShared {
  enum Vector : int { kQuery, kKey, kValue, kGate };  // the gate is the norm's gain times silu(z)

  float4 vectors[4][kDeltaSize / 4];
  float4 sums[2][kDeltaWarps][kDeltaSize / 4];  // each warp's share of Sᵀq and Sᵀk
  float decay, beta;
};

static_assert(sizeof(DeltaShared::vectors) == kDeltaThreads * sizeof(float2));

}  // namespace warpfuse::cuda
