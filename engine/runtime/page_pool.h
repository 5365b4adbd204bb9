// Who holds which pages of the KV cache. The pages' contents are the back end's.
#pragma once

#include <cstdint>
#include <vector>

#include "model/batch.h"

namespace warpfuse {

template <class Int>
constexpr Int pages_for(Int tokens) {
  return tokens == 0 ? 0 : (tokens - 1) / kPageTokens + 1;
}

// Neither call allocates, provided that a table has the capacity for its pages.
class PagePool {
 public:
  explicit PagePool(int pages);

  // Appends `count` pages to `table`, or none and returns false.
  bool take(int count, std::vector<int32_t>& table);

  // Empties `table`. Its pages go out again first, so a lightly used pool touches little memory.
  void give_back(std::vector<int32_t>& table);

  int free_pages() const { return static_cast<int>(free_.size()); }

 private:
  std::vector<int32_t> free_;  // a stack
};

}  // namespace warpfuse
