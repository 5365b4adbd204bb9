#include "runtime/page_pool.h"

#include <numeric>

namespace warpfuse {

PagePool::PagePool(int pages) : free_(pages) { std::iota(free_.rbegin(), free_.rend(), 0); }

bool PagePool::take(int count, std::vector<int32_t>& table) {
  if (count > free_pages()) return false;
  table.insert(table.end(), free_.rbegin(), free_.rbegin() + count);
  free_.resize(free_.size() - count);
  return true;
}

void PagePool::give_back(std::vector<int32_t>& table) {
  free_.insert(free_.end(), table.rbegin(), table.rend());
  table.clear();
}

}  // namespace warpfuse
