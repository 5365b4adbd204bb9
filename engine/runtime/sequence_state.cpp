#include "runtime/sequence_state.h"

#include <algorithm>

namespace warpfuse {
namespace {

// A chat template ends a prompt with up to this many tokens that the next turn's does not have.
constexpr int kRewrittenTokens = 16;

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
      max_rows_(config.max_rows),
      tables_(windows.size()),
      slot_(pool) {
  const int longest = std::min(pages_for(config.max_context), config.pages);
  for (PageTable& table : tables_) table.reserve(longest);
}

// The first group's pages name the prefixes, and those of the others are listed under its names.
int SequenceState::start(std::span<const int32_t> prompt, const CacheSalt& salt) {
  release();
  prefix_ = {.salt = salt};
  const auto [pages, common] = match(prompt);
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
  if (pool_.state_pages() == 0) return committed_;
  slot_.restore(prefix_, committed_);
  // Others are likely to part from the earlier prompt where this one does, as after a system
  // prompt. And the next turn starts near the end.
  const int kept = std::max(static_cast<int>(prompt.size()) - kRewrittenTokens, 0);
  snapshots_due_ = {common, kept / kPageTokens, whole_pages(prompt)};
  for (int& due : snapshots_due_) due *= kPageTokens;
  std::ranges::sort(snapshots_due_);
  return committed_;
}

// A prefix is usable if every group has the pages that the next row sees, and any state has a
// snapshot.
SequenceState::Match SequenceState::match(std::span<const int32_t> prompt) const {
  Match pages;
  int clear_from = 0;  // the first position that sees no missing page
  for (Prefix prefix = prefix_; pages.common < whole_pages(prompt);) {
    const PrefixIndex::Tokens tokens = page_of(prompt, pages.common);
    const auto first = pool_.index().find(prefix, tokens, 0);
    if (!first) break;
    const int end = ++pages.common * kPageTokens;
    for (int group = 1; group < groups(); ++group) {
      if (pool_.index().find(prefix, tokens, group)) continue;
      if (windows_[group] == 0) return pages;
      clear_from = std::max(clear_from, end + windows_[group] - 1);
    }
    prefix = first->prefix;
    if (end >= clear_from && (pool_.state_pages() == 0 || pool_.has_snapshot(prefix)))
      pages.usable = pages.common;
  }
  return pages;
}

int SequenceState::reach(int first) const {
  static_assert(RecurrentSlot::kMostSnapshots == kMaxSnapshots + 1);
  const auto [earliest, middle, latest] = snapshots_due_;
  const bool too_many = first < earliest && earliest < middle && middle < latest;
  const int more = (pool_.limit() - pool_.held() - slot_.pages_wanted()) / groups();
  const int end = (length() + std::clamp(more, 1, pages_for(max_rows_))) * kPageTokens;
  return too_many ? std::min(middle, end) : end;
}

bool SequenceState::grow(int end) {
  const int more = pages_for(end) - length();
  if (more <= 0) return true;
  if (!slot_.make_room(more * groups())) return false;
  for (PageTable& table : tables_) {
    for (int page = 0; page < more; ++page) table.push_back(pool_.take());
  }
  return true;
}

void SequenceState::offer(std::span<const int32_t> written, int spare) {
  while (shared_ < whole_pages(written)) {
    const Prefix before = prefix_;
    for (int group = 0; group < groups(); ++group) {
      const Prefix after =
          pool_.list(before, page_of(written, shared_), group, tables_[group][shared_]);
      if (group == 0) prefix_ = after;
    }
    const int end = ++shared_ * kPageTokens;
    if (std::ranges::count(snapshots_due_, end) == 0 || pool_.has_snapshot(prefix_)) continue;
    spare -= pool_.state_pages();
    if (spare >= 0 && pool_.make_room(pool_.state_pages())) slot_.add_snapshot(prefix_, end);
  }
}

void SequenceState::commit(int position) {
  slot_.commit(position);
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
  slot_.release();
  roll_back(0);
  committed_ = shared_ = 0;
}

int SequenceState::pages_held() const {
  int held = slot_.pages_held();
  for (int group = 0; group < groups(); ++group) held += length() - first_held(group);
  return held;
}

int SequenceState::pages_wanted(int end) const {
  int wanted = slot_.pages_wanted();
  for (int group = 0; group < groups(); ++group) {
    int more = pages_for(end) - length();
    if (const int window = windows_[group]; window > 0) {
      more = std::min(more, window_pages(window, max_rows_) - (length() - first_held(group)));
    }
    wanted += std::max(more, 0);
  }
  return std::min(wanted, pool_.limit() - pages_held());  // with which it takes shorter steps
}

int SequenceState::first_held(int group) const {
  return first_visible_page(committed_, windows_[group]);
}

}  // namespace warpfuse
