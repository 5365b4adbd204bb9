#include "runtime/sequence_state.h"

#include <algorithm>

namespace warpfuse {
namespace {

int whole_pages(std::span<const int32_t> tokens) {
  return static_cast<int>(tokens.size() / kPageTokens);
}

PrefixIndex::Tokens page_of(std::span<const int32_t> tokens, int index) {
  return tokens.subspan(size_t{kPageTokens} * index).first<kPageTokens>();
}

int first_visible_page(int position, int window) {
  return first_visible(position, window) / kPageTokens;
}

}  // namespace

SequenceState::SequenceState(PagePool& pool, std::span<const int> windows,
                             const BackendConfig& config)
    : pool_(pool),
      windows_(windows.begin(), windows.end()),
      rows_in_flight_(kMaxStepsInFlight * config.max_rows),
      tables_(windows.size()) {
  const int longest = std::min(pages_for(config.max_context), config.pages / groups());
  for (PageTable& table : tables_) table.reserve(longest);
}

// The first group's pages name the prefixes, and those of the others are listed under its names.
int SequenceState::start(std::span<const int32_t> prompt, const CacheSalt& salt) {
  release();
  prefix_ = {.salt = salt};
  const int pages = cached_pages(prompt);
  committed_ = pages * kPageTokens;
  for (; shared_ < pages; ++shared_) {
    const Prefix before = prefix_;
    for (int group = 0; group < groups(); ++group) {
      const PrefixIndex::Entry found = pool_.index()
                                           .find(before, page_of(prompt, shared_), group)
                                           .value_or(PrefixIndex::Entry{});
      if (shared_ >= first_held(group)) pool_.hold(found.page);
      if (group == 0) prefix_ = found.prefix;
      tables_[group].push_back(found.page);
    }
  }
  return committed_;
}

// The longest prefix of which every group has the pages that the next row sees.
int SequenceState::cached_pages(std::span<const int32_t> prompt) const {
  int longest = 0;
  int clear_from = 0;  // the first position that sees no missing page
  Prefix prefix = prefix_;
  for (int index = 0; index < whole_pages(prompt); ++index) {
    const int end = (index + 1) * kPageTokens;
    const auto first = pool_.index().find(prefix, page_of(prompt, index), 0);
    if (!first) break;
    for (int group = 1; group < groups(); ++group) {
      if (pool_.index().find(prefix, page_of(prompt, index), group)) continue;
      if (windows_[group] == 0) return longest;
      clear_from = std::max(clear_from, end + windows_[group] - 1);
    }
    if (end >= clear_from) longest = index + 1;
    prefix = first->prefix;
  }
  return longest;
}

bool SequenceState::grow(int end) {
  const int more = pages_for(end) - length();
  if (more <= 0) return true;
  if (!pool_.make_room(more * groups())) return false;
  for (PageTable& table : tables_) {
    for (int page = 0; page < more; ++page) table.push_back(pool_.take());
  }
  return true;
}

void SequenceState::offer(std::span<const int32_t> written) {
  for (; shared_ < whole_pages(written); ++shared_) {
    const Prefix before = prefix_;
    for (int group = 0; group < groups(); ++group) {
      const Prefix after =
          pool_.index().add(before, page_of(written, shared_), group, tables_[group][shared_]);
      if (group == 0) prefix_ = after;
    }
  }
}

void SequenceState::commit(int position) {
  for (int group = 0; group < groups(); ++group) {
    const int visible = first_visible_page(position, windows_[group]);
    for (int index = first_held(group); index < visible; ++index) {
      pool_.release(tables_[group][index]);
    }
  }
  committed_ = position;
}

// Backwards, so that a cached prefix loses its end first.
void SequenceState::roll_back(int position) {
  for (int index = length() - 1; index >= pages_for(position); --index) {
    for (int group = groups() - 1; group >= 0; --group) {
      if (index >= first_held(group)) pool_.release(tables_[group][index]);
      tables_[group].pop_back();
    }
  }
}

void SequenceState::release() {
  roll_back(0);
  committed_ = shared_ = 0;
}

int SequenceState::pages_held() const {
  int held = 0;
  for (int group = 0; group < groups(); ++group) held += length() - first_held(group);
  return held;
}

int SequenceState::pages_wanted(int end) const {
  int wanted = 0;
  for (int group = 0; group < groups(); ++group) {
    int more = pages_for(end) - length();
    if (const int window = windows_[group]; window > 0) {
      const int most = pages_for(window + rows_in_flight_) + 1;
      more = std::min(more, most - (length() - first_held(group)));
    }
    wanted += std::max(more, 0);
  }
  return wanted;
}

int SequenceState::first_held(int group) const {
  return first_visible_page(committed_, windows_[group]);
}

}  // namespace warpfuse
