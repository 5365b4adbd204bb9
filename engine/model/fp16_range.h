// Whether a model's activations can overflow FP16, judged from its weights alone.
#pragma once

#include <functional>

#include "core/thread_pool.h"
#include "model/spec.h"

namespace warpfuse {

// True only if no input at all can make an operand overflow. It reads the matrices behind a norm,
// and calls any `shed` ahead of each layer.
bool operands_fit_fp16(const ModelSpec& spec, ThreadPool& pool,
                       const std::function<void()>& shed = {});

// FP16 is the more accurate, but only a model that was stored in it is known to run in it.
DType safe_16_bit_dtype(const ModelSpec& spec, int threads, const std::function<void()>& shed = {});

}  // namespace warpfuse
