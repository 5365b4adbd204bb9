// Connecting each op to the buffers that it reads and writes.
#pragma once

#include <functional>
#include <span>

#include "cuda/ops.h"

namespace warpfuse::cuda {

// What a buffer holds. One buffer of each kind is enough where barriers or launches part the ops.
enum class Buffer : uint8_t {
  kResidual,
  kRawHeads,
  kHeads,
  kSplits,
  kAttended,
  kHidden,
  kLogits,
  kGatheredResidual,
  kGatheredAttended,
  kGatheredHidden
};

using BufferSource = std::function<void*(Buffer kind, size_t bytes_per_row)>;

// Asks `source` once for each output. The last op is the head.
void wire(std::span<Op> ops, const Workspace& space, DType precision, const BufferSource& source);

}  // namespace warpfuse::cuda
