// The gated delta rule as kernels of its own. The persistent kernel has decode/recurrence.cuh.
#pragma once

#include "cuda/common/pass.h"

namespace warpfuse::cuda {

// A row after the other: for wide decode, and for every row in FP32.
void launch_recurrent_delta_rule(const PassContext& context, const RecurrenceOp& op,
                                 const Pass& pass);

// For prompts in 16 bits. It leaves the padding of the output's rows as it is.
void launch_chunked_delta_rule(const PassContext& context, const RecurrenceOp& op,
                               const Pass& pass);

// These load the kernels, which a step must not wait for.
void prepare_recurrent_delta_rule(const PassContext& context);
void prepare_chunked_delta_rule(const PassContext& context);

// What the chunked kernels pass each other for each row, in PassContext::chunk_scratch.
inline size_t chunk_scratch_bytes(const DeltaShape& shape) {
  const size_t heads = 2 * shape.key_heads + shape.value_heads;
  return sizeof(uint16_t) * (heads * kDeltaSize + size_t{2} * shape.value_heads * kChunkTokens) +
         sizeof(float2) * shape.value_heads;
}

}  // namespace warpfuse::cuda
