// Wide decode, for sm_90a: generated rows with a launch for each op, and the bits of the persistent
// kernel. Each kernel starts on its weights or its cache while the one before it still runs.
#pragma once

#include "cuda/common/pass.h"
#include "cuda/decode/schedule.h"

namespace warpfuse::cuda {

// A CTA multiplies up to this many rows.
inline constexpr int kWideCtaRows = 128;

// PassContext::stream_k_sums has room for a CTA's sums for each of this many.
inline constexpr int kMostWideCtas = 144;
inline constexpr size_t kStreamKBytes =
    sizeof(float) * kMostWideCtas * kWideCtaRows * kWideTiles * kBlockRows;

// These load the kernels, which a step must not wait for.
void prepare_wide_linear(const PassContext& context);
void prepare_split_k_reductions(const PassContext& context, const LinearOp& op);
void prepare_split_k_reduction(const PassContext& context, const NormHeadsOp& op);
void prepare_wide_attention(const PassContext& context, const AttentionOp& op);

// Takes only the epilogues that store or gate. Each of the k_splits() has rows of its own in the
// output. Its copies may read up to a K iteration past the end of the matrix and of the input.
void launch_wide_linear(const PassContext& context, const LinearOp& op, const Pass& pass);

// Adds those up, and runs the op's epilogue.
void launch_split_k_reduction(const PassContext& context, const PartialSums& partials,
                              const LinearOp& op, const Pass& pass);

// The same for Epilogue::kAddResidual, and then the norm of the Linear that reads the result.
void launch_split_k_reduction(const PassContext& context, const PartialSums& partials,
                              const LinearOp& op, const LinearOp& reader);

// The same for Epilogue::kStore, and then the op that reads the result.
void launch_split_k_reduction(const PassContext& context, const PartialSums& partials,
                              const NormHeadsOp& op, const Pass& pass);

void launch_wide_attention(const PassContext& context, const AttentionOp& op, const Pass& pass);

// Whether launch_wide_linear() finishes an op by itself.
inline bool needs_no_reduction(const LinearOp& op) {
  return k_splits(op.matrix) == 1 &&
         (op.epilogue == Epilogue::kStore || op.epilogue == Epilogue::kStoreOperand ||
          op.epilogue == Epilogue::kActivateGated);
}

}  // namespace warpfuse::cuda
