// Who holds which pages of the KV cache. The pages' contents are the back end's.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <vector>

#include "model/backend.h"
#include "runtime/prefix_index.h"

namespace warpfuse {

template <class Int>
constexpr Int pages_for(Int tokens) {
  return tokens == 0 ? 0 : (tokens - 1) / kPageTokens + 1;
}

// A page that nobody holds keeps its prefix, and is evicted only when the pool cannot grow. So is a
// snapshot of a recurrent state, all at once, and also when there are too many. Only the
// constructor and growing allocate.
class PagePool {
 public:
  using Grow = std::function<int(int pages)>;  // as Backend::grow()

  PagePool(const BackendConfig& config, Grow grow);

  // Whether take() can now be called `count` times.
  bool make_room(int count);

  // Whether a slot has memory, as Backend::grow() says.
  bool make_room_for_slot(int slot);

  // Holds a free page, whose contents are forgotten.
  int32_t take();

  void hold(int32_t page);
  void release(int32_t page);

  // Lists a held page as PrefixIndex::add() does. It replaces a twin that nobody holds, whose
  // eviction would cut off all that follows.
  Prefix list(const Prefix& before, PrefixIndex::Tokens tokens, int group, int32_t page);

  // A snapshot is of the state that a prefix leaves. Its pages are held and released together.
  bool has_snapshot(const Prefix& prefix) const;
  void hold_snapshot(const Prefix& prefix, std::vector<int32_t>& pages);
  void list_snapshot(const Prefix& prefix, StatePages pages);
  void release_snapshot(StatePages pages);
  // Makes them plain pages of their holder, unless they have several.
  bool claim_snapshot(StatePages pages);

  // How many pages to count on: the limit, or those with memory for as long as the device refuses
  // more. It asks the device again.
  int capacity();

  int size() const { return static_cast<int>(pages_.size()); }  // the pages that have memory
  int limit() const { return limit_; }
  int held() const { return static_cast<int>(held_.size()); }
  int state_pages() const { return state_pages_; }
  const PrefixIndex& index() const { return index_; }

 private:
  using Pages = std::list<int32_t>;

  struct Page {
    Pages* list;
    Pages::iterator place;
    int holders = 0;
    uint64_t released = 0;  // when it last was, counted in releases
  };

  void move(int32_t page, Pages& list);
  void evict();
  void evict(Pages& list, int count);
  void grow(int pages);
  void resize(int pages);

  const int limit_;
  const int state_pages_;
  const Grow grow_;
  bool refused_ = false;  // the latest growth fell short
  uint64_t releases_ = 0;

  // In each, the page that came last is at the back.
  Pages blank_;  // taken from the back, so that a lightly used pool touches little memory
  Pages cached_;
  Pages snapshots_;
  Pages held_;
  std::vector<Page> pages_;
  PrefixIndex index_;
};

}  // namespace warpfuse
