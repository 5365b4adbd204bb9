// Running ops with a launch each, for any number of rows: prompts, and every row in FP32.
#pragma once

#include <span>

#include "cuda/pass/pass.h"

namespace warpfuse::cuda {

// Chooses the kernels, before the first run.
void prepare_prefill(PrefillContext& context);

void run_prefill(const PrefillContext& context, std::span<const PrefillOp> ops, const Pass& pass);

// The same for all ops but the head. Beyond the last layer's keys and values only the `wanted` rows
// matter, so the others may be dropped. Sets where each one's residual is left.
void run_layers(const PrefillContext& context, std::span<const PrefillOp> ops, Pass pass,
                std::span<Row> wanted);

}  // namespace warpfuse::cuda
