// What no input at all can make an activation exceed, judged from the weights alone.
#pragma once

#include <vector>

#include "core/thread_pool.h"
#include "model/spec.h"

namespace warpfuse {

// Of any element of a norm's output.
float output_bound(const Norm& norm);

// Of each output of a projection that follows `norm`.
std::vector<float> output_bounds(const Norm& norm, const Projection& part, ThreadPool& pool);

}  // namespace warpfuse
