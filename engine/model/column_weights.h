// Which columns of a matrix deserve the finest grid, judged from the weights alone.
#pragma once

#include <functional>

#include "core/thread_pool.h"
#include "model/plan.h"

namespace warpfuse {

// Sets the column scales and the importance of what is about to be quantised, and divides the norms
// by those scales. For INT4 it reads most of the weights, and calls `poll`, if set, meanwhile.
void weigh_columns(Plan& model, ThreadPool& pool, const std::function<void()>& poll = {});

}  // namespace warpfuse
