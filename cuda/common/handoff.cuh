// The handoff: how one op's results reach the next. An op is written against this interface, and
// decode has two more ways to provide it: a barrier across the grid, and mailboxes.
#pragma once

#include "cuda/common/ptx/global.cuh"

namespace warpfuse::cuda {

// Where a value lies. One that is not wanted reads as zeros.
struct Source {
  const void* address;
  bool wanted;

  // Lets a Source stand in for the function `source(i)`, where there is only one value.
  __device__ __forceinline__ Source operator()(int /*index*/) const { return *this; }
};

// An earlier launch wrote the inputs, so plain loads and stores will do.
struct KernelBoundary {
  // Whether a reader polls for each value, and so sees only what was sent through the handoff.
  static constexpr bool kPolls = false;

  // Comes before the first receive() of an op.
  __device__ __forceinline__ void wait() const {}

  // Gets `values[i]` of the last op's results from `source(i)`. A whole warp calls it.
  template <class Value, int kCount, class SourceOf>
  __device__ __forceinline__ void receive(Value (&values)[kCount], SourceOf source) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto [address, wanted] = source(i);
      __builtin_assume(__isGlobal(address));
      values[i] = wanted ? *static_cast<const Value*>(address) : Value{};
    }
  }

  // The same in two halves, for an older op's results: peek() starts reading without waiting, and
  // confirm() waits for whatever had not arrived.
  template <class Value, int kCount, class SourceOf>
  __device__ __forceinline__ void peek(Value (&values)[kCount], SourceOf source) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = source(i).wanted ? __ldcg(static_cast<const Value*>(source(i).address)) : Value{};
  }

  template <class Value, int kCount, class SourceOf>
  __device__ __forceinline__ void confirm(Value (& /*values*/)[kCount], SourceOf /*source*/) const {
  }

  // A 16-bit value is sent by a whole warp, to consecutive addresses.
  template <class Value>
  __device__ __forceinline__ void send(void* to, Value value) const {
    __builtin_assume(__isGlobal(to));
    *static_cast<Value*>(to) = value;
  }

  // The only reader of a value has finished with it.
  template <class Value>
  __device__ __forceinline__ void discard(Value* /*value*/) const {}
};

// For a row that may lie past the end.
struct PredicatedStore : KernelBoundary {
  bool wanted;

  template <class Value>
  __device__ __forceinline__ void send(void* to, Value value) const {
    ptx::store_if(wanted, to, value);
  }
};

}  // namespace warpfuse::cuda
