// The handoff for few rows. Every word of a result has an address of its own, its mailbox, which
// starts out holding a sentinel. A reader polls the words that it needs. Data is its own flag, so
// no fence is needed, and a fence is most of a barrier's cost while weights are streaming.
#pragma once

#include "cuda/common/handoff.cuh"
#include "cuda/decode/worker.cuh"

namespace warpfuse::cuda {

// Has the interface of KernelBoundary, and of GridBarrier.
class Mailbox {
 public:
  static constexpr bool kPolls = true;

  __device__ __forceinline__ static void arrive() { WorkerBarrier::sync(); }
  __device__ __forceinline__ static void wait() {}

  template <class Value, int kCount, class SourceOf>
  __device__ __forceinline__ static void receive(Value (&values)[kCount], SourceOf source) {
#pragma unroll
    for (Value& unwanted : values) unwanted = as<Value>(filled_with<Value>(0));
    spin_until_all([&] { return load(values, source), have_arrived(values); });
  }

  template <class Value, int kCount, class SourceOf>
  __device__ __forceinline__ static void peek(Value (&values)[kCount], SourceOf source) {
#pragma unroll
    for (Value& unwanted : values) unwanted = as<Value>(filled_with<Value>(0));
    load(values, source);
  }

  template <class Value, int kCount, class SourceOf>
  __device__ __forceinline__ static void confirm(Value (&values)[kCount], SourceOf source) {
    spin_until_all([&] { return have_arrived(values) || (load(values, source), false); });
  }

  template <class Value>
  __device__ __forceinline__ static void send(void* to, Value value) {
    if constexpr (sizeof(Value) == 2) {
      const uint32_t low = as<uint16_t>(value);
      const uint32_t word = low | __shfl_down_sync(kAllLanes, low, 1) << 16;
      if (lane_index() % 2 == 0) send(to, word);
    } else {
      ptx::store_relaxed(to, as<ptx::WordsOf<Value>>(value));
    }
  }

  template <class Value>
  __device__ __forceinline__ static void discard(Value* value) {
    ptx::store_relaxed(value, filled_with<Value>(kEmptyMailbox));
  }

 private:
  template <class To, class From>
  __device__ __forceinline__ static To as(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
  }

  template <class Value>
  __device__ __forceinline__ static ptx::WordsOf<Value> filled_with(uint32_t fill) {
    ptx::WordsOf<Value> words;
#pragma unroll
    for (uint32_t& word : words.word) word = fill;
    return words;
  }

  template <class Value, int kCount, class SourceOf>
  __device__ __forceinline__ static void load(Value (&values)[kCount], SourceOf source) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      auto words = as<ptx::WordsOf<Value>>(values[i]);
      ptx::load_relaxed(words, source(i).address, source(i).wanted);
      values[i] = as<Value>(words);
    }
  }

  template <class Value, int kCount>
  __device__ __forceinline__ static bool have_arrived(const Value (&values)[kCount]) {
    uint32_t highest = 0;
#pragma unroll
    for (const Value& value : values) {
#pragma unroll
      for (const uint32_t word : as<ptx::WordsOf<Value>>(value).word) highest = max(highest, word);
    }
    return highest != kEmptyMailbox;
  }
};

// Which set this launch uses. The workers and the helper warp call it together.
__device__ __forceinline__ int claim_mailboxes(const Mailboxes& mailboxes) {
  if (threadIdx.x == 0) {
    const uint64_t starts = atomicAdd(reinterpret_cast<unsigned long long*>(mailboxes.starts), 1);
    decode_shared().mailbox_set = starts / gridDim.x % 2;
  }
  sync_with_helper(0);
  return decode_shared().mailbox_set;
}

// kThreads consecutive threads of each CTA call it.
template <int kThreads>
__device__ __forceinline__ void empty_mailboxes(const Mailboxes& mailboxes, int set) {
  for (size_t i = blockIdx.x * kThreads + threadIdx.x % kThreads;
       i < mailboxes.set_bytes / sizeof(uint4); i += gridDim.x * kThreads) {
    Mailbox::discard(static_cast<uint4*>(mailboxes.sets[set].words) + i);
  }
}

}  // namespace warpfuse::cuda
