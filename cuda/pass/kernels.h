// The launch of each op for any number of rows, which prefill and the single operations share.
#pragma once

#include <span>

#include "cuda/pass/pass.h"

namespace warpfuse::cuda {

void launch_embed(const PrefillContext& context, const EmbedOp& op, const Pass& pass);
void launch_gather(const PrefillContext& context, const GatherOp& op, const Pass& pass);
void launch_norm(const PrefillContext& context, const LinearOp& op, const Pass& pass);
void launch_norm_heads(const PrefillContext& context, const NormHeadsOp& op, const Pass& pass);

// Moves at most kPassRows rows of attention's output and of the residual to the front, in their
// order.
void launch_keep_rows(const PrefillContext& context, const AttentionOp& attention, float* residual,
                      std::span<const Row> rows);

// Copies the pages that a pass attends to from a cache in FP8 to the context's widened cache.
void launch_widen_cache(const PrefillContext& context, const AttentionOp& op, const Pass& pass);

// On tensor cores, in 16 bits.
void prepare_gemm(const PrefillContext& context);
void launch_gemm(const PrefillContext& context, const LinearOp& op, const Pass& pass);
void prepare_flash_attention(const PrefillContext& context);
void launch_flash_attention(const PrefillContext& context, const AttentionOp& op, const Pass& pass);

// The same with wgmma, where the build has sm_90a and the GPU runs that.
bool has_hopper_kernels(cudaStream_t stream);
void prepare_hopper_gemm(const PrefillContext& context);
void launch_hopper_gemm(const PrefillContext& context, const PrefillOp& op, SplitNorm norm,
                        const Pass& pass);
void prepare_hopper_attention(const PrefillContext& context);
void launch_hopper_attention(const PrefillContext& context, const AttentionOp& op,
                             const Pass& pass);

// Norms a Linear's inputs if it has a norm, and makes QuantizedRows of them. Only for that GEMM.
void launch_quantize(const PrefillContext& context, const PrefillOp& op, const Pass& pass);

// In true FP32.
void launch_fp32_linear(const PrefillContext& context, const LinearOp& op, const Pass& pass);
void launch_fp32_attention(const PrefillContext& context, const AttentionOp& op, const Pass& pass);

}  // namespace warpfuse::cuda
