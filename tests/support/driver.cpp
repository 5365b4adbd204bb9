#include "support/driver.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <stdexcept>
#include <utility>

#include "core/error.h"
#include "model/column_weights.h"
#include "support/allocation_counter.h"

namespace warpfuse::test {

Plan plan_for(const ModelSpec& spec, const WeightRecipe& weights) {
  Plan plan = make_plan(spec);
  apply_recipe(weights, plan);
  ThreadPool pool(1);
  weigh_columns(plan, pool);
  return plan;
}

void skip_unless_it_runs(const Device& device, const Plan& plan, const BackendConfig& config) {
  const std::optional<std::string> missing = device.lacks(plan, config);
  if (!missing) return;
  [&] { GTEST_SKIP() << device.description() << " cannot run " << *missing; }();
  throw testing::AssertionException({testing::TestPartResult::kSkip, __FILE__, __LINE__, ""});
}

Driver::Driver(const Device& device, const ModelSpec& spec, const BackendConfig& config,
               const WeightRecipe& weights)
    : Driver(device, plan_for(spec, weights), config) {}

Driver::Driver(const Device& device, const Plan& plan, BackendConfig config)
    : vocab_size_(plan.dimensions.vocab_size),
      groups_(group_caches(plan, config.max_context)),
      state_pages_(device.state_pages(plan, config)),
      sequences_(config.slots) {
  skip_unless_it_runs(device, plan, config);
  constexpr int kSnapshots = 8;
  const bool committed = config.committed_pages == config.pages;
  config.state_pages = state_pages_;
  config.pages += (config.slots + kSnapshots) * ceil_div(state_pages_, groups_.count());
  if (committed) config.committed_pages = config.pages;
  free_pages_.resize(config.pages);
  config.pages *= groups_.count();
  config.committed_pages *= groups_.count();
  backend_ = device.load(plan, config);
  std::iota(free_pages_.begin(), free_pages_.end(), 0);
  std::shuffle(free_pages_.begin(), free_pages_.end(), std::mt19937(1));
}

template <class Call>
void Driver::counting(const Call& call) {
  const uint64_t before = host_allocations();
  call();
  allocations_ += host_allocations() - before;
}

void Driver::open(int slot, const SamplerSettings& settings, const std::vector<TokenBias>& biases,
                  const std::vector<int32_t>& prompt, const std::vector<int32_t>& generated) {
  const Sequence old = std::exchange(sequences_.at(slot), {});
  // In this order, the next state starts on pages that held keys and values, and the reverse.
  free_pages_.insert(free_pages_.end(), old.state_pages.begin(), old.state_pages.end());
  free_pages_.insert(free_pages_.end(), old.pages.begin() + old.borrowed, old.pages.end());
  backend_->grow(slot + 1);
  counting([&] { backend_->open(slot, settings, biases, prompt, generated); });
}

void Driver::place(int slot, const std::vector<int32_t>& pages, int position) {
  for (const int32_t page : pages) std::erase(free_pages_, page);
  sequences_.at(slot) = {.position = position, .pages = pages, .placed = true};
}

void Driver::resume(int slot, int from_slot, int position) {
  const Sequence& from = sequences_.at(from_slot);
  const int pages = position / kPageTokens;
  sequences_.at(slot) = {.position = position,
                         .pages = {from.pages.begin(), from.pages.begin() + pages},
                         .borrowed = pages,
                         .absorbed = position,
                         .source = from.snapshots.at(position)};
}

bool Driver::takes_prompt_rows(int slot) const {
  const Sequence& sequence = sequences_.at(slot);
  return !recurrent() || (!sequence.generating && sequence.position % kChunkTokens == 0);
}

int32_t Driver::take_page() {
  if (free_pages_.empty()) fail<std::logic_error>("the test needs a larger pool of pages");
  const int32_t page = free_pages_.back();
  free_pages_.pop_back();
  return page;
}

void Driver::grow_to(int32_t page) {
  const int needed = (page + 1) * groups_.count();
  if (backend_->grow(needed) < needed) fail<DeviceError>("no memory for ", needed, " pages");
}

std::vector<int32_t> Driver::take_state(Sequence& sequence) {
  std::vector<int32_t> pages;
  for (int index = 0; index < state_pages_; ++index) {
    if (index % groups_.count() == 0) grow_to(sequence.state_pages.emplace_back(take_page()));
    pages.push_back(sequence.state_pages.back() * groups_.count() + index % groups_.count());
  }
  return pages;
}

RecurrentState Driver::state_for(const Feed& feed, Sequence& sequence) {
  if (!recurrent()) return {};
  if (sequence.state.empty()) {
    sequence.state = take_state(sequence);
  } else {
    sequence.source.clear();
  }
  sequence.due.clear();
  for (const int position : feed.snapshots)
    sequence.due.push_back({position, sequence.snapshots[position] = take_state(sequence)});
  return {sequence.state, sequence.absorbed, sequence.source, sequence.due};
}

Segment Driver::extend(const Feed& feed) {
  Sequence& sequence = sequences_.at(feed.slot);
  const int first = sequence.position;
  if (feed.kind == RowKind::kPrompt && !takes_prompt_rows(feed.slot))
    fail<std::logic_error>("a recurrent state takes no prompt rows at position ", first);
  const RecurrentState state = state_for(feed, sequence);
  sequence.position += static_cast<int>(feed.tokens.size());
  sequence.absorbed = sequence.position - feed.guesses;
  sequence.generating = feed.kind == RowKind::kGenerated;
  while (std::ssize(sequence.pages) * kPageTokens < sequence.position)
    sequence.pages.push_back(take_page());
  grow_to(std::ranges::max(sequence.pages));
  sequence.tables = tables_of(sequence.pages, sequence.placed ? 0 : first);
  return {feed.slot, feed.kind, first, feed.tokens, sequence.tables, feed.guesses, state};
}

std::vector<PageTable> Driver::tables_of(const std::vector<int32_t>& pages, int first_row) const {
  std::vector<PageTable> tables(groups_.count());
  for (int group = 0; group < groups_.count(); ++group) {
    for (const int32_t page : pages) tables[group].push_back(page * groups_.count() + group);
    const int released = first_visible(first_row, groups_.groups[group].window) / kPageTokens;
    std::fill_n(tables[group].begin(), released, tables.front().back());
  }
  return tables;
}

void Driver::submit(const std::vector<Feed>& feeds) {
  std::vector<Segment> segments;
  std::vector<Output> outputs;
  Answers answers;
  int batch_rows = 0;
  for (const Feed& feed : feeds) batch_rows += static_cast<int>(feed.tokens.size());

  for (const Feed& feed : feeds) {
    const int index = static_cast<int>(segments.size());
    const Segment& segment = segments.emplace_back(extend(feed));
    if (feed.ask == Ask::kNothing) continue;
    const int last = static_cast<int>(feed.tokens.size()) - 1;
    for (int row = feed.ask == Ask::kDraw ? last : 0; row <= last; ++row) {
      const int position = segment.position + row;
      const bool draws = row == last && feed.ask != Ask::kLogits;
      Answer& answer = answers.emplace_back(Answer{feed.slot, position, feed.kind, batch_rows});
      if (feed.ask != Ask::kDraw) {
        answer.logits.assign(vocab_size_, std::numeric_limits<float>::quiet_NaN());
      }
      outputs.push_back({index, row, draws ? -1 : target_at(position), answer.logits.data()});
    }
  }
  counting([&] { backend_->submit({segments, outputs}); });
  in_flight_.push_back(std::move(answers));
}

Answers Driver::collect() {
  std::span<const RowResult> results;
  counting([&] { results = backend_->collect(); });
  Answers answers = std::move(in_flight_.front());
  in_flight_.pop_front();
  if (results.size() != answers.size()) {
    fail<std::logic_error>(results.size(), " results came for ", answers.size(), " outputs");
  }
  for (size_t index = 0; index < results.size(); ++index) answers[index].result = results[index];
  return answers;
}

Answers Driver::step(const std::vector<Feed>& feeds) {
  submit(feeds);
  return collect();
}

}  // namespace warpfuse::test
