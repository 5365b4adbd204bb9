// The running CTA's DecodeShared.
#pragma once

#include "cuda/decode/shared_layout.h"

namespace warpfuse::cuda {

__device__ __forceinline__ DecodeShared& decode_shared() {
  extern __shared__ DecodeShared shared_memory[];
  return shared_memory[0];
}

}  // namespace warpfuse::cuda
