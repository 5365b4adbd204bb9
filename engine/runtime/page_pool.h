// Who holds which pages of the KV cache. The pages' contents are the back end's.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <vector>

#include "model/batch.h"
#include "runtime/prefix_index.h"

namespace warpfuse {

template <class Int>
constexpr Int pages_for(Int tokens) {
  return tokens == 0 ? 0 : (tokens - 1) / kPageTokens + 1;
}

// A page that nobody holds keeps its prefix, and is evicted only when the pool cannot grow. Only
// the constructor and growing allocate.
class PagePool {
 public:
  using Grow = std::function<int(int pages)>;  // as Backend::grow()

  PagePool(int committed, int limit, Grow grow);

  // Whether take() can now be called `count` times.
  bool make_room(int count);

  // Holds a free page, whose contents are forgotten.
  int32_t take();

  void hold(int32_t page);
  void release(int32_t page);

  // How many pages to count on: the limit, or those with memory for as long as the device refuses
  // more. It asks the device again.
  int capacity();

  int size() const { return static_cast<int>(pages_.size()); }  // the pages that have memory
  int held() const { return static_cast<int>(held_.size()); }
  PrefixIndex& index() { return index_; }

 private:
  using Pages = std::list<int32_t>;

  struct Page {
    Pages::iterator place;  // in one of the three lists
    int holders = 0;
  };

  void grow(int pages);
  void resize(int pages);

  const int limit_;
  const Grow grow_;
  bool refused_ = false;  // the latest growth fell short

  Pages blank_;   // the latest first, so that a lightly used pool touches little memory
  Pages cached_;  // the least recently used first
  Pages held_;
  std::vector<Page> pages_;
  PrefixIndex index_;
};

}  // namespace warpfuse
