#include "runtime/page_pool.h"

#include <ranges>
#include <utility>

namespace warpfuse {
namespace {

int whole_pages(std::span<const int32_t> tokens) {
  return static_cast<int>(tokens.size() / kPageTokens);
}

PrefixIndex::Tokens page_of(std::span<const int32_t> tokens, int index) {
  return tokens.subspan(size_t{kPageTokens} * index).first<kPageTokens>();
}

}  // namespace

PagePool::PagePool(int pages) : pages_(pages), index_(pages) {
  for (int page = 0; page < pages; ++page) pages_[page].place = free_.insert(free_.end(), page);
}

bool PagePool::take(int count, std::span<const int32_t> prompt, HeldPages& table,
                    const CacheSalt& salt) {
  if (count - held_pages_of(prompt, salt) > free_pages()) return false;
  table.prefix = {.salt = salt};
  reuse(prompt, table);
  while (std::ssize(table.pages) < count) {
    const int32_t page = table.pages.emplace_back(free_.front());
    index_.forget(page);
    hold(page);
  }
  return true;
}

void PagePool::reuse(std::span<const int32_t> prompt, HeldPages& table) {
  for (; table.shared < whole_pages(prompt); ++table.shared) {
    const auto found = index_.find(table.prefix, page_of(prompt, table.shared));
    if (!found) return;
    hold(found->page);
    table.prefix = found->prefix;
    if (table.shared == std::ssize(table.pages)) {
      table.pages.push_back(found->page);
    } else {
      release(std::exchange(table.pages[table.shared], found->page));
    }
  }
}

void PagePool::offer(std::span<const int32_t> written, HeldPages& table) {
  for (; table.shared < whole_pages(written); ++table.shared) {
    table.prefix =
        index_.add(table.prefix, page_of(written, table.shared), table.pages[table.shared]);
  }
}

// Backwards, so that a prefix loses its end first.
void PagePool::give_back(HeldPages& table) {
  for (const int32_t page : std::views::reverse(table.pages)) release(page);
  table.pages.clear();
  table.shared = 0;
}

// Those that reuse() would find and that are not free.
int PagePool::held_pages_of(std::span<const int32_t> prompt, const CacheSalt& salt) const {
  int held = 0;
  Prefix prefix{.salt = salt};
  for (int index = 0; index < whole_pages(prompt); ++index) {
    const auto found = index_.find(prefix, page_of(prompt, index));
    if (!found) break;
    if (pages_[found->page].holders > 0) ++held;
    prefix = found->prefix;
  }
  return held;
}

void PagePool::hold(int32_t page) {
  if (pages_[page].holders++ == 0) held_.splice(held_.end(), free_, pages_[page].place);
}

void PagePool::release(int32_t page) {
  if (--pages_[page].holders > 0) return;
  free_.splice(index_.lists(page) ? free_.end() : free_.begin(), held_, pages_[page].place);
}

}  // namespace warpfuse
