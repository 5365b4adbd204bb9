// What one sequence holds of the pool. The scheduler deals in positions, and sees no page.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/backend.h"
#include "runtime/page_pool.h"

namespace warpfuse {

// A page table for each cache group. No call allocates, unless the pool grows.
class SequenceState {
 public:
  // `windows` has that of each cache group.
  SequenceState(PagePool& pool, std::span<const int> windows, const BackendConfig& config);

  // Starts afresh, with as much of `prompt` as the prefix cache has under `salt`. Gives the
  // position of the first row to compute.
  int start(std::span<const int32_t> prompt, const CacheSalt& salt);

  // Makes room for the rows before `end`, or changes nothing and returns false.
  bool grow(int end);

  // Lets others reuse the whole pages of `written`, with which the sequence starts.
  void offer(std::span<const int32_t> written);

  // The rows before `position` have run and will not run again. Releases what only they could see.
  void commit(int position);

  // Forgets the rows from `position` on, none of which is committed, offered or in flight.
  void roll_back(int position);

  void release();

  int pages_held() const;

  // The most pages that it will hold beyond those, on its way to `end`.
  int pages_wanted(int end) const;

  std::span<const PageTable> tables() const { return tables_; }

 private:
  int groups() const { return static_cast<int>(tables_.size()); }
  int length() const { return static_cast<int>(tables_.front().size()); }
  int first_held(int group) const;
  int cached_pages(std::span<const int32_t> prompt) const;

  PagePool& pool_;
  const std::vector<int> windows_;
  const int rows_in_flight_;  // at most
  std::vector<PageTable> tables_;
  int committed_ = 0;  // a position
  int shared_ = 0;     // of the first pages, which have been reused or offered
  Prefix prefix_;      // that those hold
};

}  // namespace warpfuse
