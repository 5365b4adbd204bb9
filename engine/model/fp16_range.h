// Whether a model's activations can overflow FP16, judged from its weights alone.
#pragma once

#include "core/thread_pool.h"
#include "model/spec.h"

namespace warpfuse {

// True only if no input at all can make an operand overflow. It reads the matrices behind a norm.
bool operands_fit_fp16(const ModelSpec& spec, ThreadPool& pool);

// FP16 is the more accurate, but only a model that was stored in it is known to run in it.
DType safe_16_bit_dtype(const ModelSpec& spec, int threads);

}  // namespace warpfuse
