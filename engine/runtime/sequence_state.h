// What one sequence holds of the pool. The scheduler deals in positions, and sees no page.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "model/backend.h"
#include "runtime/page_pool.h"
#include "runtime/recurrent_slot.h"

namespace warpfuse {

// The most pages that a windowed group needs for a step in which a sequence has so many rows.
constexpr int window_pages(int window, int rows) { return pages_for(window + rows) + 1; }

// A page table for each cache group, and any recurrent state. No call allocates, unless the pool
// grows.
class SequenceState {
 public:
  // `windows` has that of each cache group.
  SequenceState(PagePool& pool, std::span<const int> windows, const BackendConfig& config);

  // Starts afresh, with as much of `prompt` as the prefix cache has under `salt`. Gives the
  // position of the first row to compute.
  int start(std::span<const int32_t> prompt, const CacheSalt& salt);

  // Its prompt may be cut only at multiples of this.
  int chunk() const { return pool_.state_pages() > 0 ? kChunkTokens : 1; }

  // Where a segment from `first` should stop at the latest: with the pages that are free, though it
  // may always ask for one in each group, and with no more snapshots than a segment can write.
  int reach(int first) const;

  // Whether it starts from a snapshot that `segment` writes, and so cannot share its step.
  bool restores_from(const Segment& segment) const { return slot_.restores_from(segment); }

  // Makes room for the rows before `end`, or changes nothing and returns false.
  bool grow(int end);

  // Lets others reuse the whole pages of `written`, with which the sequence starts. Snapshots take
  // at most `spare` pages.
  void offer(std::span<const int32_t> written, int spare);

  // For the next segment, which has room and absorbs the rows before `end`.
  RecurrentState advance(int end) { return slot_.advance(end); }

  // The rows before `position` have run and will not run again. Releases what only they could see.
  void commit(int position);

  // Forgets the rows from `position` on, none of which is committed, offered or in flight.
  void roll_back(int position);

  // In place of that, if a Rollback has moved the segment in flight. It keeps its pages.
  void move_back(int rows) { slot_.move_back(rows); }

  void release();

  int pages_held() const;

  // The most pages that it will need beyond those, on its way to `end`.
  int pages_wanted(int end) const;

  std::span<const PageTable> tables() const { return tables_; }

 private:
  int groups() const { return static_cast<int>(tables_.size()); }
  int length() const { return static_cast<int>(tables_.front().size()); }
  int first_held(int group) const;

  // In pages of a prompt.
  struct Match {
    int usable = 0;
    int common = 0;  // with an earlier prompt
  };
  Match match(std::span<const int32_t> prompt) const;

  PagePool& pool_;
  const std::vector<int> windows_;
  const int max_rows_;
  std::vector<PageTable> tables_;
  RecurrentSlot slot_;
  std::array<int, RecurrentSlot::kMostSnapshots> snapshots_due_{};  // positions; 0 for none
  int committed_ = 0;                                               // a position
  int shared_ = 0;  // of the first pages, which have been reused or offered
  Prefix prefix_;   // that those hold
};

}  // namespace warpfuse
