// A mixture of experts for any number of rows, with a launch for each step and no wait for the
// host. Routing lists the rows of each expert, a product goes through those lists, and a sum ends
// the layer.
#pragma once

#include "cuda/common/pass.h"

namespace warpfuse::cuda {

// These load the kernels, which a step must not wait for.
void prepare_routing(const PassContext& context);
void prepare_grouped_gemm(const PassContext& context, const ExpertsOp& op);
void prepare_batch_experts(const PassContext& context);

// Also fills PassContext::expert_lists, and norms the experts' input.
void launch_route(const PassContext& context, const RouteOp& op, const PartialSums& logits);

// The products: for prompts, for generated rows, and without tensor cores. A gated op reads its
// normed input and writes its output. The other leaves PassContext::expert_results.
void launch_grouped_gemm(const PassContext& context, const ExpertsOp& op, const Pass& pass);
void launch_batch_experts(const PassContext& context, const ExpertsOp& op, const Pass& pass);
void launch_fp32_experts(const PassContext& context, const ExpertsOp& op, const Pass& pass);

// Adds those up, and empties the lists.
void launch_sum_of_experts(const PassContext& context, const ExpertsOp& op, const Pass& pass);

// The same for a few rows, and then the norm of the Linear that reads the result.
void launch_sum_of_experts(const PassContext& context, const ExpertsOp& op, const LinearOp& reader,
                           const Pass& pass);

}  // namespace warpfuse::cuda
