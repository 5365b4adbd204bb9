// The CPU back end's kernels as single operations on the caller's arrays. A result depends neither
// on the number of threads nor on the other rows or heads of a call.
#pragma once

#include "ops/cpu.h"

namespace warpfuse::ops {

// Over each row. `y` may be `x`.
void softmax(const Cpu& cpu, const TensorView& x, Target y);
void normalize(const Cpu& cpu, const Norm& norm, const TensorView& x, Target y);
void activate(const Cpu& cpu, Activation activation, const TensorView& x, Target y);

// The weights are [outputs, inputs]. Plain ones are packed during the call.
void linear(const Cpu& cpu, const LinearCall& call, const cpu::PackedMatrix& weights);
void linear(const Cpu& cpu, const LinearCall& call, const TensorView& weights);

// A query that sees no key gives zeros, and a log-sum of minus infinity.
void attention(const Cpu& cpu, const AttentionCall& call);
void attention_backward(const Cpu& cpu, const AttentionCall& call, const Gradients& gradients);

}  // namespace warpfuse::ops
