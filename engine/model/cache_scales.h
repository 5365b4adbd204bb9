// Keeps keys and values within the range of an FP8 cache.
#pragma once

#include "core/thread_pool.h"
#include "model/plan.h"

namespace warpfuse {

// Gives the plan of `spec` the checkpoint's scales. Where it has none, a scale is the smallest
// power of two from 1 up with which no input can saturate. That reads the key and value matrices.
void scale_fp8_cache(const ModelSpec& spec, Plan& model, ThreadPool& pool,
                     const ModelSpec* drafter = nullptr);

}  // namespace warpfuse
