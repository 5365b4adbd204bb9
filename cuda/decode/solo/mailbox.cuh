// The handoff for one row. Every word of a result has an address of its own that starts out empty,
// and a reader polls the words that it needs. Data is its own signal, so no fence is needed, and a
// fence is most of a barrier's cost while weights are streaming.
#pragma once

#include "cuda/decode/worker.cuh"
#include "cuda/stages/handoff.cuh"

#ifndef SCOUT
#define SCOUT 1
#endif
namespace warpfuse::cuda {

// Has the interface of Settled, and of GridBarrier.
class Mailbox {
 public:
  __device__ explicit Mailbox(Watchdog& watchdog) : watchdog_(watchdog) {}

  __device__ __forceinline__ static void arrive() { WorkerBarrier::sync(); }
  __device__ __forceinline__ static void wait() {}

  // Polls only the first value until it is there: a whole grid that polled whole vectors would
  // slow down the stores that it waits for.
  template <class Value, int kCount, class SourceOf>
  __device__ __forceinline__ void receive(Value (&values)[kCount], SourceOf source) const {
    poll<(kCount > SCOUT ? 1 : 0)>(values, source);
  }

  template <class Value, int kCount, class SourceOf>
  __device__ __forceinline__ void gather(Value (&values)[kCount], SourceOf source) const {
    poll<0>(values, source);
  }

  __device__ __forceinline__ static float2 peek(const float2* from) {
    ptx::WordsOf<float2> words;
    ptx::load_relaxed(words, from);
    return as<float2>(words);
  }

  __device__ __forceinline__ void confirm(float2& value, const float2* from) const {
    if (__builtin_expect(!empty(as<ptx::WordsOf<float2>>(value)), true)) return;
    watchdog_.spin_until([&] { return !empty(as<ptx::WordsOf<float2>>(value = peek(from))); });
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

  template <int kCount>
  __device__ __forceinline__ static bool empty(const ptx::Words<kCount>& words) {
    bool any = false;
#pragma unroll
    for (const uint32_t word : words.word) any |= word == kEmptyMailbox;
    return any;
  }

  // Waits for the first kScouts values, then for the rest. Asks again only for what is missing.
  template <int kScouts, class Value, int kCount, class SourceOf>
  __device__ __forceinline__ void poll(Value (&values)[kCount], SourceOf source) const {
    ptx::WordsOf<Value> words[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) words[i] = filled_with<Value>(source(i).wanted ? kEmptyMailbox : 0);
    const auto wait_for = [&](int begin, int end) {
      watchdog_.spin_until([&] {
#pragma unroll
        for (int i = begin; i < end; ++i) {
          if (empty(words[i])) ptx::load_relaxed(words[i], source(i).address);
        }
        bool missing = false;
#pragma unroll
        for (int i = begin; i < end; ++i) missing |= empty(words[i]);
        return !missing;
      });
    };
    if constexpr (kScouts > 0) wait_for(0, kScouts);
    wait_for(kScouts, kCount);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = as<Value>(words[i]);
  }

  Watchdog& watchdog_;
};

struct SoloWorker : WorkerBase {
  static constexpr bool kSolo = true;

  __device__ SoloWorker(const DecodeArguments& arguments, DecodeShared& shared)
      : WorkerBase(arguments, shared, 1), handoff(watchdog) {}

  Mailbox handoff;
};

}  // namespace warpfuse::cuda
