// The pages of one sequence's recurrent state, and of the snapshots that it reads and writes.
#pragma once

#include <cstdint>
#include <vector>

#include "model/batch.h"
#include "runtime/page_pool.h"

namespace warpfuse {

// A snapshot is held only until the step that uses it has run. Only the constructor allocates.
class RecurrentSlot {
 public:
  explicit RecurrentSlot(PagePool& pool);

  // Starts from the snapshot of `prefix`, which ends at `position`.
  void restore(const Prefix& prefix, int position);

  int pages_held() const { return static_cast<int>(pages_.size()); }
  int pages_wanted() const { return pool_.state_pages() - pages_held(); }

  // Takes the state's pages and leaves room for `others` more, or returns false. Where there is no
  // room for a copy, the snapshot that it starts from becomes the state.
  bool make_room(int others);

  // Has the next segment write a snapshot. The pool must have room for it.
  void add_snapshot(const Prefix& prefix, int position);

  // For the next segment, which absorbs the rows before `end`.
  RecurrentState advance(int end);

  // The latest segment lay so many rows earlier.
  void move_back(int rows) { absorbed_ -= rows; }

  // Whether it starts from a snapshot that `segment` writes.
  bool restores_from(const Segment& segment) const;

  // The rows before `position` have run.
  void commit(int position);

  void release();

  static constexpr int kMostSnapshots = 3;  // of one prompt

 private:
  PagePool& pool_;
  std::vector<int32_t> pages_;
  std::vector<int32_t> source_;
  int absorbed_ = 0;       // rows, once the steps in flight have run
  bool restored_ = false;  // a segment has read the source

  std::vector<int32_t> snapshot_pages_;
  std::vector<Snapshot> snapshots_;  // by position
  size_t started_ = 0;               // of those, which are in a step
  size_t released_ = 0;
};

}  // namespace warpfuse
