#include "fake_device.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <numeric>
#include <utility>

#include "model/cache_groups.h"
#include "model/slot_tokens.h"
#include "model/token_mask.h"
#include "support/random_model.h"

namespace warpfuse {
namespace {

class FakeBackend : public Backend {
 public:
  FakeBackend(FakeModel& model, const Plan& plan, const BackendConfig& config)
      : model_(model),
        config_(config),
        groups_(group_caches(plan, config.max_context).groups),
        cache_(config.committed_pages),
        draws_(config.slots),
        slot_tokens_(size_t{kSlotTokens} * config.slots),
        biases_(config.slots) {
    model_.loaded = true;
  }
  ~FakeBackend() override { model_.loaded = false; }

  int grow(int pages) override {
    EXPECT_LE(pages, config_.pages);
    const int granted = std::min<int>(pages, model_.most_pages);
    if (granted > std::ssize(cache_)) cache_.resize(granted);
    if (pages > std::ssize(cache_)) ++model_.refusals;
    return static_cast<int>(cache_.size());
  }

  void open(int slot, const SamplerSettings& settings, std::span<const TokenBias> biases,
            std::span<const int32_t> prompt, std::span<const int32_t> generated) override {
    for (const Step& step : steps_) EXPECT_EQ(std::ranges::count(step.rows, slot, &Rows::slot), 0);
    EXPECT_LT(slot, std::ssize(cache_));
    biases_.at(slot).clear();
    slot_token(slot, kSampledToken) = kUndefined;
    draws_[slot] = settings.penalises() ? std::optional(generated.size()) : std::nullopt;
    const std::lock_guard lock(model_.mutex);
    model_.last_prompt.assign(prompt.begin(), prompt.end());
    model_.last_sampler = settings;
    model_.last_biases.assign(biases.begin(), biases.end());
  }

  void mask(int slot, std::span<const uint32_t> allowed,
            std::span<const TokenBias> biases) override {
    biases_.at(slot).resize(FakeModel::kVocabSize);
    write_masked_biases(allowed, biases, biases_[slot]);
  }

  void submit(const Batch& batch) override {
    Step step{.outputs = {batch.outputs.begin(), batch.outputs.end()}};
    FakeModel::StepRows rows;
    for (const Segment& segment : batch.segments) {
      step.rows.push_back({segment.slot,
                           segment.kind,
                           segment.position,
                           {segment.tokens.begin(), segment.tokens.end()},
                           {segment.tables.begin(), segment.tables.end()},
                           biases_.at(segment.slot),
                           StateUse(segment)});
      if (config_.state_pages > 0) expect_within_limits(segment);
      (segment.kind == RowKind::kPrompt ? rows.prompt : rows.generated) +=
          static_cast<int>(segment.tokens.size());
      EXPECT_LE(segment.position + std::ssize(segment.tokens), config_.max_context);
    }
    EXPECT_LE(rows.prompt + rows.generated, config_.max_rows);
    steps_.push_back(std::move(step));
    EXPECT_LE(steps_.size(), kMaxStepsInFlight);
    expect_no_writes_to_pages_in_use();

    const std::lock_guard lock(model_.mutex);
    ++model_.submitted_steps;
    model_.step_rows.push_back(rows);
    model_.most_in_flight = std::max(model_.most_in_flight, static_cast<int>(steps_.size()));
    model_.most_segments = std::max(model_.most_segments, static_cast<int>(batch.segments.size()));
  }

  void run_drafter(int /*plan*/, const Batch& /*batch*/) override { FAIL() << "it has no drafter"; }

  std::span<const RowResult> collect() override {
    wait_for_permission();
    const Step step = std::move(steps_.at(0));
    steps_.pop_front();
    ++collected_;
    for (const Rows& rows : step.rows) {
      int position = rows.position;
      for (const int32_t token : rows.tokens) {
        for (size_t group = 0; group < groups_.size(); ++group) {
          Page& page = page_at(rows, group, position);
          page.tokens[position % kPageTokens] = token < 0 ? slot_token(rows.slot, token) : token;
          page.start = position / kPageTokens * kPageTokens;
          page.group = group;
        }
        ++position;
      }
    }
    for (const Rows& rows : step.rows) {
      if (config_.state_pages > 0) advance_state(rows);
    }
    results_.clear();
    for (const Output& output : step.outputs) {
      const Rows& rows = step.rows.at(output.segment);
      results_.push_back(result_of(rows, output));
      if (output.target < 0) keep_draw(rows, output);
    }
    return results_;
  }

 private:
  static constexpr int32_t kUndefined = -2;

  static constexpr size_t kStateGroup = -1;

  using PageList = std::vector<int32_t>;

  // A copy of what a segment says about its state.
  struct StateUse {
    explicit StateUse(const Segment& segment)
        : pages(segment.state.pages.begin(), segment.state.pages.end()),
          source(segment.state.source.begin(), segment.state.source.end()),
          position(segment.state.position),
          guesses(segment.guesses) {
      for (const auto& [at, list] : segment.state.snapshots)
        snapshots[at].assign(list.begin(), list.end());
    }

    PageList pages, source;
    int position, guesses;
    std::map<int, PageList> snapshots;
  };

  struct State {
    uint64_t hash = 0;
    int position = 0;
    TokenIds guesses;
    int step = 0;  // that wrote it

    void absorb(int32_t token) { hash = hash * 1'000'003 + token + 1, ++position; }
    bool operator==(const State&) const = default;
  };

  struct Rows {
    int slot;
    RowKind kind;
    int position;
    TokenIds tokens;
    std::vector<PageTable> tables;
    std::vector<float> biases;  // empty without a mask
    StateUse state;
  };
  struct Step {
    std::vector<Rows> rows;
    std::vector<Output> outputs;
  };

  struct Page {
    std::array<int32_t, kPageTokens> tokens;
    int start = 0;  // the position of the first, at the latest write, or its place in a state
    size_t group = 0;
    State state;
  };

  Page& page_at(const Rows& rows, size_t group, int position) {
    return cache_.at(rows.tables.at(group).at(position / kPageTokens));
  }

  // What a group shows to the row at `position`.
  TokenIds seen_by(const Rows& rows, size_t group, int position) {
    const int first = first_visible(position, groups_[group].window);
    TokenIds tokens(position + 1 - first);
    for (int at = first; at <= position;) {
      const Page& page = page_at(rows, group, at);
      const int start = at / kPageTokens * kPageTokens;
      const int end = std::min(start + kPageTokens, position + 1);
      if (page.start != start || page.group != group) ADD_FAILURE() << "a wrong page at " << at;
      std::copy_n(&page.tokens[at - start], end - at, &tokens[at - first]);
      at = end;
    }
    return tokens;
  }

  void expect_within_limits(const Segment& segment) const {
    const auto& [pages, position, source, snapshots] = segment.state;
    const auto rows = static_cast<int>(segment.tokens.size());
    EXPECT_LE(segment.guesses, std::min(rows - 1, kMaxGuesses));
    if (segment.kind == RowKind::kGenerated) {
      EXPECT_TRUE(source.empty() && snapshots.empty());
      return;
    }
    EXPECT_TRUE(position == segment.position && position % kChunkTokens == 0) << position;
    EXPECT_EQ(segment.guesses, 0);
    EXPECT_LE(snapshots.size(), kMaxSnapshots);
    for (const Snapshot& snapshot : snapshots) {
      EXPECT_EQ(snapshot.position % kPageTokens, 0);
      EXPECT_TRUE(snapshot.position > position && snapshot.position <= position + rows);
    }
  }

  State read_state(const PageList& pages) const {
    EXPECT_EQ(pages.size(), config_.state_pages);
    const State& state = cache_.at(pages.at(0)).state;
    for (int part = 0; const int32_t index : pages) {
      const Page& page = cache_.at(index);
      EXPECT_TRUE(page.group == kStateGroup && page.start == part++ && page.state == state);
    }
    EXPECT_LT(state.step, collected_);
    return state;
  }

  void write_state(const State& state, const PageList& pages) {
    EXPECT_EQ(pages.size(), config_.state_pages);
    for (int part = 0; const int32_t index : pages) {
      cache_.at(index) = {.start = part++, .group = kStateGroup, .state = state};
    }
  }

  void advance_state(const Rows& rows) {
    const StateUse& use = rows.state;
    State state =
        use.position == 0 ? State() : read_state(use.source.empty() ? use.pages : use.source);
    ASSERT_EQ(state.position, use.position);
    for (int guess = 0; state.position < rows.position; ++guess, ++model_.replayed_guesses) {
      state.absorb(state.guesses.at(guess));
    }
    const TokenIds tokens =
        seen_by(rows, 0, rows.position + static_cast<int>(rows.tokens.size()) - 1);
    State expected;
    while (expected.position < rows.position) expected.absorb(tokens[expected.position]);
    EXPECT_EQ(state.hash, expected.hash);

    state.step = collected_;
    state.guesses.assign(tokens.end() - use.guesses, tokens.end());
    while (state.position + use.guesses < std::ssize(tokens)) {
      state.absorb(tokens[state.position]);
      if (!use.snapshots.contains(state.position)) continue;
      write_state(state, use.snapshots.at(state.position));
      ++model_.snapshots;
    }
    write_state(state, use.pages);
  }

  int32_t& slot_token(int slot, int32_t name) { return slot_tokens_.at(token_place(slot, name)); }

  // Once the last row of a draft has drawn, only its hits count.
  void keep_draw(const Rows& rows, const Output& output) {
    const int guesses = rows.state.guesses;
    if (output.row + 1 < std::ssize(rows.tokens)) return;
    const std::span<RowResult> draws = std::span(results_).last(guesses + 1);
    int& hits = draws.front().hits;
    while (hits < guesses && draws[hits].token == rows.tokens[hits + 1]) ++hits;
    slot_token(rows.slot, kSampledToken) = draws[hits].token;
    if (auto& count = draws_.at(rows.slot)) *count -= guesses - hits;
  }

  RowResult result_of(const Rows& rows, const Output& output) {
    const TokenIds sequence = seen_by(rows, 0, rows.position + output.row);
    for (size_t group = 1; group < groups_.size(); ++group) {  // none sees further than the first
      const TokenIds seen = seen_by(rows, group, rows.position + output.row);
      EXPECT_TRUE(std::ranges::equal(seen, std::span(sequence).last(seen.size()))) << group;
    }
    const int32_t next = model_.next_token(sequence);
    if (output.logits != nullptr) {
      std::iota(output.logits, output.logits + FakeModel::kVocabSize, static_cast<float>(next));
    }
    int32_t token = output.target < 0 ? std::max(next, 0) : output.target;
    if (auto& draws = draws_.at(rows.slot); draws && output.target < 0) {
      token = static_cast<int32_t>((token + (*draws)++) % FakeModel::kVocabSize);
    }
    while (output.target < 0 && !rows.biases.empty() && rows.biases[token] == kBanned) {
      token = (token + 1) % FakeModel::kVocabSize;
    }
    return {token, fake_score(next, token), next != FakeModel::kOverflow, {}};
  }

  void expect_no_writes_to_pages_in_use() const {
    std::map<int32_t, int> users;  // the latest slot with each page
    for (const Step& step : steps_) {
      for (const Rows& rows : step.rows) {
        const auto use = [&](std::span<const int32_t> pages, bool only_reads) {
          for (const int32_t page : pages) {
            int& user = users.try_emplace(page, rows.slot).first->second;
            EXPECT_TRUE(std::exchange(user, rows.slot) == rows.slot || only_reads);
          }
        };
        use(rows.state.source, true);
        use(rows.state.pages, false);
        for (const auto& [position, pages] : rows.state.snapshots) use(pages, false);
        for (size_t group = 0; group < groups_.size(); ++group) {
          const PageTable& table = rows.tables.at(group);
          const int first = first_visible(rows.position, groups_[group].window) / kPageTokens;
          EXPECT_LT(std::ranges::max(table), std::ssize(cache_));
          const int written = rows.position / kPageTokens;
          use(std::span(table).subspan(first, written - first), true);
          use(std::span(table).subspan(written), false);
        }
      }
    }
  }

  void wait_for_permission() {
    std::unique_lock lock(model_.mutex);
    while (model_.collected_steps >= model_.allowed_steps) {
      model_.held = true;
      model_.changed.notify_all();
      model_.changed.wait(lock);
    }
    ++model_.collected_steps;
  }

  FakeModel& model_;
  const BackendConfig config_;
  const std::vector<CacheGroup> groups_;
  std::vector<Page> cache_;
  std::vector<std::optional<size_t>> draws_;  // by slot, if it has penalties
  TokenIds slot_tokens_;
  std::vector<std::vector<float>> biases_;
  std::deque<Step> steps_;
  std::vector<RowResult> results_;
  int collected_ = 0;
};

class FakeDevice : public Device {
 public:
  explicit FakeDevice(FakeModel& model) : model_(model) {}

  std::string name() const override { return model_.device_name; }
  std::string description() const override { return "a fake"; }
  size_t free_bytes() const override { return model_.free_bytes; }
  bool asynchronous() const override { return model_.asynchronous; }
  bool quantizes_inputs() const override { return model_.quantizes_inputs; }
  bool has_bf16() const override { return model_.has_bf16; }
  std::optional<std::string> lacks(const Plan& plan,
                                   const BackendConfig& /*config*/) const override {
    if (!plan.drafter.empty() && !model_.runs_drafters) return "this drafter";
    return model_.lacks;
  }
  double measure_bandwidth() const override { return 1; }

  int state_pages(const Plan& /*plan*/, const BackendConfig& /*config*/) const override {
    return model_.state_pages;
  }

  MemoryUse memory_for(const Plan& plan, const BackendConfig& config) const override {
    size_t weight_bytes = FakeModel::kWeightBytes + plan.drafter.size() * FakeModel::kDrafterBytes;
    for (const Stage& stage : plan.layers()) {
      const auto* linear = std::get_if<Linear>(&stage);
      if (linear != nullptr && linear->prefill_copy) weight_bytes += FakeModel::kCopyBytes;
    }
    return {weight_bytes, config.pages * FakeModel::kPageBytes, 0};
  }

  std::unique_ptr<Backend> load(const Plan& plan, const BackendConfig& config) const override {
    for (int count = 0; count < model_.polls; ++count) config.poll();
    return std::make_unique<FakeBackend>(model_, plan, config);
  }

 private:
  FakeModel& model_;
};

}  // namespace

int32_t FakeModel::hash_of(std::span<const int32_t> sequence) {
  uint64_t hash = 0;
  for (const int32_t token : sequence) hash = mix_bits(hash + token);
  return static_cast<int32_t>(hash % kVocabSize);
}

TokenIds FakeModel::continuation(TokenIds prompt, int tokens) {
  for (int index = 0; index < tokens; ++index) prompt.push_back(hash_of(prompt));
  return {prompt.end() - tokens, prompt.end()};
}

std::unique_ptr<Device> FakeModel::device() { return std::make_unique<FakeDevice>(*this); }

Deployment FakeModel::deployment(EngineOptions options) {
  if (!options.speculate) options.speculate = speculate;
  Checkpoint checkpoint{.family = "fake", .generation = generation};
  checkpoint.spec.dimensions = {.vocab_size = kVocabSize, .max_positions = kMaxPositions};
  if (const auto layers = static_cast<int>(windows.size()); layers > 0) {
    checkpoint.spec = test::random_model(
        {.sizes = {kVocabSize, 16, 16, 1, 1, 16, layers, kMaxPositions}, .windows = windows});
  }
  checkpoint.spec.stored_dtype = stored_dtype;
  return deploy(std::move(checkpoint), tokenizer, device(), options);
}

void FakeModel::allow_steps(int steps) {
  const std::lock_guard lock(mutex);
  allowed_steps = steps;
  held = false;
  changed.notify_all();
}

void FakeModel::wait_until_held() {
  std::unique_lock lock(mutex);
  changed.wait(lock, [&] { return held; });
}

TokenIds some_tokens(int size, int seed) {
  TokenIds ids(size);
  uint64_t bits = seed;
  for (int32_t& id : ids) {
    bits = mix_bits(bits + 1);
    id = static_cast<int32_t>(bits % FakeModel::kVocabSize);
  }
  return ids;
}

}  // namespace warpfuse
