// Chooses the steps in which each sequence writes its recurrent state back.
//
// In a wide batch the states are much of a step's traffic, and a write costs as much as a read. So
// a state is written only every few steps. The rows in between are kept and replayed as guesses
// are, which gives the same bits.
#pragma once

#include <vector>

#include "cuda/common/ops.h"
#include "model/batch.h"

namespace warpfuse::cuda {

class StateWrites {
 public:
  // With a longer period or fewer sequences, the replays cost more than the writes that they save.
  static constexpr int kPeriod = 3;
  static constexpr int kLeastSequences = 8;

  explicit StateWrites(int slots) : unwritten_(slots) {}

  void open(int slot) { unwritten_[slot] = 0; }

  // Has the first row of a generated segment replay what its state lacks, and perhaps defer too.
  void adjust(Row& first, const Segment& segment, const Batch& batch) {
    int& unwritten = unwritten_[segment.slot];
    first.absorbed -= unwritten;
    const int rows = first.position + 1 - first.absorbed;
    const bool defers =
        may_defer(batch) && segment.tokens.size() == 1 && rows < kPeriod && !has_turn(first);
    if (defers) first.first_guess = first.absorbed;
    unwritten = defers ? rows : 0;
  }

 private:
  static_assert(kPeriod <= kMaxGuesses);

  // A Rollback moves the rows by amounts that the host does not know.
  static bool may_defer(const Batch& batch) {
    return std::ssize(batch.segments) >= kLeastSequences && batch.rollback.steps_back == 0;
  }

  // Sequences that start together write in different steps, so that replays overlap with writes.
  static bool has_turn(const Row& row) { return (row.position + row.slot) % kPeriod == 0; }

  std::vector<int> unwritten_;  // by slot: rows that RecurrentState::position counts too soon
};

}  // namespace warpfuse::cuda
