// Running generated rows with a launch for each op.
#pragma once

#include <span>

#include "cuda/common/pass.h"

namespace warpfuse::cuda {

// Loads the kernels, which a step must not wait for.
void prepare_wide_decode(const PassContext& context, std::span<const Op> ops);

// Without sm_90a, only for a RouteOp or an ExpertsOp.
void run_wide_decode(const PassContext& context, std::span<const PassOp> ops, const Pass& pass);

}  // namespace warpfuse::cuda
