// The wrong guesses of each slot in the latest steps, and the Rollback that they call for.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "model/backend.h"

namespace warpfuse::cpu {

class DraftMisses {
 public:
  explicit DraftMisses(const BackendConfig& config) {
    misses_.fill(std::vector<int>(config.slots));
    segments_.reserve(config.slots);
    outputs_.reserve(config.max_rows);
  }

  void start_step() {
    std::ranges::rotate(misses_, misses_.end() - 1);
    std::ranges::fill(misses_.front(), 0);
  }

  void set(int slot, int misses) { misses_.front()[slot] = misses; }

  // Valid until the next call.
  Batch rolled_back(const Batch& batch) {
    if (batch.rollback.steps_back == 0) return batch;
    const std::vector<int>& misses = misses_[batch.rollback.steps_back - 1];
    segments_.assign(batch.segments.begin(), batch.segments.end());
    outputs_.assign(batch.outputs.begin(), batch.outputs.end());
    for (Segment& segment : segments_) {
      segment.position -= misses[segment.slot];
      if (batch.rollback.of_exchange_rows) segment.exchange_row -= misses[segment.slot];
    }
    for (Output& output : outputs_) output.anchor -= misses[segments_[output.segment].slot];
    return {segments_, outputs_};
  }

 private:
  std::array<std::vector<int>, kMaxStepsInFlight> misses_;  // by slot, the latest step's first
  std::vector<Segment> segments_;
  std::vector<Output> outputs_;
};

}  // namespace warpfuse::cpu
