// What the GPU knows of each open sequence: its page tables and its sampler's state.
#pragma once

#include <span>
#include <vector>

#include "cuda/common/handles.h"
#include "cuda/runtime/scratch.h"

namespace warpfuse::cuda {

class Slots {
 public:
  Slots(const Scratch& scratch, int slots, cudaStream_t stream);

  int count() const { return static_cast<int>(sampling_.size()); }

  void open(int slot, const SamplerSettings& settings, std::span<const TokenBias> biases,
            std::span<const int32_t> prompt, std::span<const int32_t> generated);

  void mask(int slot, std::span<const uint32_t> allowed);

  // Sends a segment's pages if they are new. `staging` is pinned and lasts as long as the step.
  void update_pages(const Segment& segment, Arena& staging);

  // Likewise its guesses, unless a drafter has left them on the GPU.
  void update_draft(const Segment& segment, Arena& staging) const;

  Draw draw_for(const Segment& segment, const Output& output, int logits_row, int result) const;
  std::span<const VerifiedDraft> drafts_of(const Batch& batch, Arena& staging) const;

 private:
  struct Sampling {
    SamplerSettings settings;
    bool biased = false;
    bool masked = false;
  };

  void update_table(size_t start, std::span<const int32_t> entries, Arena& staging);
  void update_state_table(const Segment& segment, Arena& staging);

  // Sends one slot's row of a table over the vocabulary, which `fill` makes from zeros.
  template <class Entry, class Fill>
  void send_row(Entry* table, int slot, Fill fill);

  const Scratch& scratch_;
  cudaStream_t stream_;
  std::vector<Sampling> sampling_;
  std::vector<int32_t> page_tables_;  // as the GPU will have them
  std::vector<int32_t> state_table_;  // of one slot, while it is made
  PinnedMemory row_;
  Event row_sent_ = make_event();
  PinnedMemory masks_;  // a slot has one draw in flight at most, and so needs one mask
};

}  // namespace warpfuse::cuda
