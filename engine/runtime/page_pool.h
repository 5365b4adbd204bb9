// Who holds which pages of the KV cache. The pages' contents are the back end's.
#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <vector>

#include "model/batch.h"
#include "runtime/prefix_index.h"

namespace warpfuse {

template <class Int>
constexpr Int pages_for(Int tokens) {
  return tokens == 0 ? 0 : (tokens - 1) / kPageTokens + 1;
}

// One sequence's pages.
struct HeldPages {
  std::vector<int32_t> pages;
  int shared = 0;  // of the first ones, which have been reused or offered
  Prefix prefix;   // that those hold
};

// A page that nobody holds keeps its prefix until it is needed for something else. No call
// allocates, provided that a table has the capacity for its pages.
class PagePool {
 public:
  explicit PagePool(int pages);

  // Gives an empty table `count` pages, or none and returns false. It reuses what it can of
  // `prompt`. The table shares pages only with those of an equal `salt`.
  bool take(int count, std::span<const int32_t> prompt, HeldPages& table,
            const CacheSalt& salt = nullptr);

  // Trades the first unwritten pages of a table for any that hold whole pages of `prompt` already.
  void reuse(std::span<const int32_t> prompt, HeldPages& table);

  // Lets others reuse the whole pages of `written`, with which the table's sequence starts.
  void offer(std::span<const int32_t> written, HeldPages& table);

  // Empties `table`.
  void give_back(HeldPages& table);

  int free_pages() const { return static_cast<int>(free_.size()); }

 private:
  using Pages = std::list<int32_t>;

  struct Page {
    Pages::iterator place;  // in one of the two lists
    int holders = 0;
  };

  int held_pages_of(std::span<const int32_t> prompt, const CacheSalt& salt) const;
  void hold(int32_t page);
  void release(int32_t page);

  // In the order in which they go out. First come those without a prefix, the latest first, so that
  // a lightly used pool touches little memory. Then come the others, the least recently used first.
  Pages free_;
  Pages held_;
  std::vector<Page> pages_;
  PrefixIndex index_;
};

}  // namespace warpfuse
