#include "runtime/page_pool.h"

#include <algorithm>
#include <array>
#include <utility>

namespace warpfuse {
namespace {

// Any pool may keep this many. Beyond them, snapshots take at most two thirds of it: the pool grows
// rather than evicts, and one of them can be as large as thousands of tokens.
constexpr int kFewSnapshots = 8;

// A snapshot's pages are listed behind its prefix, in place of cache groups -1, -2 and so on.
constexpr std::array<int32_t, kPageTokens> kNoTokens{};

}  // namespace

PagePool::PagePool(const BackendConfig& config, Grow grow)
    : limit_(config.pages), state_pages_(config.state_pages), grow_(std::move(grow)) {
  resize(config.committed_pages);
}

bool PagePool::make_room(int count) {
  const int missing = count - static_cast<int>(blank_.size());
  if (missing > 0 && size() < limit_) grow(std::min(size() + missing, limit_));
  return count <= size() - held();
}

bool PagePool::make_room_for_slot(int slot) {
  if (size() <= slot && slot < limit_) grow(slot + 1);
  return size() > slot;
}

int32_t PagePool::take() {
  if (blank_.empty()) evict();
  const int32_t page = blank_.back();
  hold(page);
  return page;
}

void PagePool::hold(int32_t page) {
  if (pages_[page].holders++ == 0) move(page, held_);
}

void PagePool::release(int32_t page) {
  pages_[page].released = ++releases_;
  if (--pages_[page].holders == 0) move(page, index_.lists(page) ? cached_ : blank_);
}

Prefix PagePool::list(const Prefix& before, PrefixIndex::Tokens tokens, int group, int32_t page) {
  const auto twin = index_.find(before, tokens, group);
  if (!twin) return index_.add(before, tokens, group, page);
  if (pages_[twin->page].holders == 0) {
    index_.replace(twin->page, page);
    move(twin->page, blank_);
  }
  return twin->prefix;
}

bool PagePool::has_snapshot(const Prefix& prefix) const {
  return index_.find(prefix, kNoTokens, -1).has_value();
}

void PagePool::hold_snapshot(const Prefix& prefix, std::vector<int32_t>& pages) {
  for (int group = -1; const auto part = index_.find(prefix, kNoTokens, group); --group) {
    hold(pages.emplace_back(part->page));
  }
}

void PagePool::list_snapshot(const Prefix& prefix, StatePages pages) {
  for (int group = 0; const int32_t page : pages) index_.add(prefix, kNoTokens, --group, page);
}

void PagePool::release_snapshot(StatePages pages) {
  for (const int32_t page : pages) {
    release(page);
    if (pages_[page].holders == 0) move(page, snapshots_);
  }
  const int most = std::max(kFewSnapshots * state_pages_, size() / 3 * 2);
  if (std::ssize(snapshots_) > most) evict(snapshots_, state_pages_);
}

bool PagePool::claim_snapshot(StatePages pages) {
  if (pages_[pages.front()].holders > 1) return false;
  for (const int32_t page : pages) index_.forget(page);
  return true;
}

int PagePool::capacity() {
  if (refused_) grow(size() + 1);
  return refused_ ? size() : limit_;
}

void PagePool::move(int32_t page, Pages& list) {
  list.splice(list.end(), *std::exchange(pages_[page].list, &list), pages_[page].place);
}

// The page or the snapshot that was used least recently.
void PagePool::evict() {
  const auto age = [&](const Pages& list) {
    return list.empty() ? 0 : releases_ + 1 - pages_[list.front()].released;
  };
  age(snapshots_) > age(cached_) ? evict(snapshots_, state_pages_) : evict(cached_, 1);
}

void PagePool::evict(Pages& list, int count) {
  for (; count > 0; --count) {
    index_.forget(list.front());
    move(list.front(), blank_);
  }
}

void PagePool::grow(int pages) {
  resize(grow_(pages));
  refused_ = size() < pages;
}

void PagePool::resize(int pages) {
  while (size() < pages) pages_.push_back({&blank_, blank_.insert(blank_.begin(), size())});
  index_.resize(size());
}

}  // namespace warpfuse
