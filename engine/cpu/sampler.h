// The Sample stage, as model/sampling.h specifies it.
#pragma once

#include <cstdint>
#include <span>

#include "core/arena.h"
#include "cpu/kernels.h"
#include "model/slot_tokens.h"

namespace warpfuse::cpu {

// A view of each slot's state and of the scratch of some lanes. Draws may run side by side in
// different lanes.
class Sampler {
 public:
  Sampler(int vocab_size, int slots, int lanes, const Kernels& kernels, Arena& arena);

  int lanes() const { return lanes_; }
  size_t vocab_size() const { return vocab_size_; }

  void open(int slot, const SamplerSettings& settings, std::span<const TokenBias> biases,
            std::span<const int32_t> prompt, std::span<const int32_t> generated);

  void mask(int slot, std::span<const uint32_t> allowed, std::span<const TokenBias> biases);

  RowResult score(const float* logits, int slot, int32_t target) const;
  RowResult draw(const float* logits, int slot, DrawRole role, int lane);

  // Of these, `name` is what stands for a token, such as kSampledToken.
  int32_t token(int slot, int32_t name) const { return tokens_[token_place(slot, name)]; }
  void keep(int slot, int32_t name, int32_t drawn);

  void set_draft(int slot, std::span<const int32_t> guesses);
  int keep_hits(int slot, int guesses);

 private:
  struct Slot {
    SamplerSettings settings;
    bool biased = false;
  };

  // One slot's or one lane's part of a table.
  template <class T>
  std::span<T> part(T* table, int index) const {
    return {table + index * vocab_size_, vocab_size_};
  }

  void add_logprobs(std::span<const float> logits, Peak peak, int slot, RowResult& result) const;
  std::span<const float> adjust(std::span<const float> logits, int slot, int guesses,
                                int lane) const;
  uint32_t* penalised_uses(int slot) const;
  float top_k_cutoff(const Candidates& candidates, int k, int lane) const;
  float top_p_cutoff(const Candidates& candidates, float p, int lane) const;

  size_t vocab_size_;
  int lanes_;
  const Kernels& kernels_;
  Slot* slots_;
  int32_t* tokens_;        // [slots, kSlotTokens]
  float* biases_;          // [slots, vocab_size], valid if the slot is biased
  uint32_t* uses_;         // [slots, vocab_size], valid if its settings penalise
  float* scores_;          // [lanes, vocab_size]
  float* masses_;          // [lanes, vocab_size]
  Candidate* candidates_;  // [lanes, vocab_size]
};

}  // namespace warpfuse::cpu
