#include "runtime/recurrent_slot.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace warpfuse {

RecurrentSlot::RecurrentSlot(PagePool& pool) : pool_(pool) {
  const size_t pages = pool.state_pages();
  pages_.reserve(pages);
  source_.reserve(pages);
  snapshot_pages_.reserve(kMostSnapshots * pages);
  snapshots_.reserve(kMostSnapshots);
}

void RecurrentSlot::restore(const Prefix& prefix, int position) {
  pool_.hold_snapshot(prefix, source_);
  absorbed_ = position;
}

bool RecurrentSlot::make_room(int others) {
  if (pool_.make_room(others + pages_wanted())) {
    while (pages_wanted() > 0) pages_.push_back(pool_.take());
    return true;
  }
  if (restored_ || source_.empty() || !pool_.make_room(others) || !pool_.claim_snapshot(source_))
    return false;
  pages_.swap(source_);
  return true;
}

void RecurrentSlot::add_snapshot(const Prefix& prefix, int position) {
  for (int page = 0; page < pool_.state_pages(); ++page) snapshot_pages_.push_back(pool_.take());
  snapshots_.push_back({position, std::span(snapshot_pages_).last(pool_.state_pages())});
  pool_.list_snapshot(prefix, snapshots_.back().pages);
}

RecurrentState RecurrentSlot::advance(int end) {
  return {.pages = pages_,
          .position = std::exchange(absorbed_, end),
          .source = std::exchange(restored_, true) ? StatePages() : source_,
          .snapshots = std::span(snapshots_).subspan(std::exchange(started_, snapshots_.size()))};
}

bool RecurrentSlot::restores_from(const Segment& segment) const {
  return std::ranges::any_of(segment.state.snapshots, [&](const Snapshot& snapshot) {
    return std::ranges::equal(snapshot.pages, source_);
  });
}

void RecurrentSlot::commit(int position) {
  pool_.release_snapshot(source_);
  source_.clear();
  for (; released_ < snapshots_.size() && snapshots_[released_].position <= position; ++released_) {
    pool_.release_snapshot(snapshots_[released_].pages);
  }
}

void RecurrentSlot::release() {
  commit(std::numeric_limits<int>::max());
  for (const int32_t page : pages_) pool_.release(page);
  pages_.clear();
  snapshot_pages_.clear();
  snapshots_.clear();
  absorbed_ = 0;
  restored_ = false;
  started_ = released_ = 0;
}

}  // namespace warpfuse
