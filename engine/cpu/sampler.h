// The Sample stage, as model/sampling.h specifies it.
#pragma once

#include <cstdint>
#include <span>

#include "core/arena.h"
#include "cpu/kernels.h"
#include "model/batch.h"

namespace warpfuse::cpu {

// A view of each slot's state and of the scratch of some lanes. Calls may run side by side if they
// have different lanes and draw for different slots.
class Sampler {
 public:
  Sampler(int vocab_size, int slots, int lanes, const Kernels& kernels, Arena& arena);

  int lanes() const { return lanes_; }

  void open(int slot, const SamplerSettings& settings, std::span<const TokenBias> biases,
            std::span<const int32_t> prompt, std::span<const int32_t> generated);

  void mask(int slot, std::span<const uint32_t> allowed, std::span<const TokenBias> biases);

  RowResult score(const float* logits, int slot, int32_t target) const;
  RowResult draw(const float* logits, int slot, int position, int lane);

  // Apart from draw(), since several lanes may draw for one slot.
  void set_latest_draw(int slot, int32_t token) { slots_[slot].latest_draw = token; }
  int32_t latest_draw(int slot) const { return slots_[slot].latest_draw; }

 private:
  struct Slot {
    SamplerSettings settings;
    bool biased = false;
    int32_t latest_draw = 0;
  };

  // One slot's or one lane's part of a table.
  template <class T>
  std::span<T> part(T* table, int index) const {
    return {table + index * vocab_size_, vocab_size_};
  }

  void add_logprobs(std::span<const float> logits, Peak peak, int slot, RowResult& result) const;
  std::span<const float> adjust(std::span<const float> logits, int slot, int lane) const;
  float top_k_cutoff(const Candidates& candidates, int k, int lane) const;
  float top_p_cutoff(const Candidates& candidates, float p, int lane) const;

  size_t vocab_size_;
  int lanes_;
  const Kernels& kernels_;
  Slot* slots_;
  float* biases_;          // [slots, vocab_size], valid if the slot is biased
  uint32_t* uses_;         // [slots, vocab_size], valid if its settings penalise
  float* scores_;          // [lanes, vocab_size]
  float* masses_;          // [lanes, vocab_size]
  Candidate* candidates_;  // [lanes, vocab_size]
};

}  // namespace warpfuse::cpu
