#include "runtime/prefix_index.h"

#include <algorithm>
#include <functional>
#include <string_view>
#include <tuple>
#include <utility>

namespace warpfuse {

void PrefixIndex::resize(int pages) {
  Entries source;
  while (std::ssize(pages_) < pages)
    pages_.push_back({source.extract(source.try_emplace({}).first)});
}

std::optional<PrefixIndex::Entry> PrefixIndex::find(const Prefix& before, Tokens tokens,
                                                    int group) const {
  const auto found = entries_.find(key_of(before, tokens, group));
  return found == entries_.end() ? std::nullopt : std::optional(found->second);
}

Prefix PrefixIndex::add(const Prefix& before, Tokens tokens, int group, int32_t page) {
  auto& [spare, listed] = pages_[page];
  spare.key() = key_of(before, tokens, group);
  spare.mapped() = {page, Prefix{++names_}};
  listed = entries_.insert(std::move(spare)).position;
  return listed->second.prefix;
}

void PrefixIndex::replace(int32_t twin, int32_t page) {
  std::swap(pages_[twin], pages_[page]);
  pages_[page].listed->second.page = page;
}

void PrefixIndex::forget(int32_t page) {
  if (lists(page)) pages_[page].spare = entries_.extract(pages_[page].listed);
}

bool PrefixIndex::Key::operator<(const Key& other) const {
  const auto contents = [](const Key& key) {
    const auto& [name, salt] = key.before;
    return std::make_tuple(name, key.group, salt ? *salt : std::string_view(),
                           std::cref(key.tokens));
  };
  return contents(*this) < contents(other);
}

PrefixIndex::Key PrefixIndex::key_of(const Prefix& before, Tokens tokens, int group) {
  Key key{before, group, {}};
  std::ranges::copy(tokens, key.tokens.begin());
  return key;
}

}  // namespace warpfuse
