#include "runtime/page_pool.h"

#include <algorithm>
#include <utility>

namespace warpfuse {

PagePool::PagePool(int committed, int limit, Grow grow) : limit_(limit), grow_(std::move(grow)) {
  resize(committed);
}

bool PagePool::make_room(int count) {
  const int missing = count - static_cast<int>(blank_.size());
  if (missing > 0 && size() < limit_) grow(std::min(size() + missing, limit_));
  return count <= size() - held();
}

int32_t PagePool::take() {
  const int32_t page = (blank_.empty() ? cached_ : blank_).front();
  hold(page);
  index_.forget(page);
  return page;
}

void PagePool::hold(int32_t page) {
  if (pages_[page].holders++ > 0) return;
  held_.splice(held_.end(), index_.lists(page) ? cached_ : blank_, pages_[page].place);
}

void PagePool::release(int32_t page) {
  if (--pages_[page].holders > 0) return;
  if (index_.lists(page)) return cached_.splice(cached_.end(), held_, pages_[page].place);
  blank_.splice(blank_.begin(), held_, pages_[page].place);
}

int PagePool::capacity() {
  if (refused_) grow(size() + 1);
  return refused_ ? size() : limit_;
}

void PagePool::grow(int pages) {
  resize(grow_(pages));
  refused_ = size() < pages;
}

void PagePool::resize(int pages) {
  while (size() < pages) pages_.push_back({blank_.insert(blank_.end(), size())});
  index_.resize(size());
}

}  // namespace warpfuse
