// Recurrent states, as model/batch.h describes them: chunks, replays, guesses and snapshots.
#include <algorithm>
#include <cmath>

#include "backend/fixture.h"
#include "core/error.h"

namespace warpfuse::test {
namespace {

using enum RowKind;

Answers from_position(Answers answers, int position) {
  std::erase_if(answers, [&](const Answer& answer) { return answer.position < position; });
  return answers;
}

// The same rows for another slot, which otherwise has a text of its own.
Feed in_slot(int slot, Feed feed) {
  feed.slot = slot;
  return feed;
}

Feed with_snapshots(Feed feed, const std::vector<int>& positions) {
  feed.snapshots = positions;
  return feed;
}

// A step of speculation: rows that are known, and then guesses of which the first ones are right.
struct Round {
  int known, guesses, right;

  Feed feed(const Driver& driver, int slot) const {
    Feed rows = generated(driver, slot, known + guesses);
    rows.guesses = guesses;
    for (int32_t& token : std::span(rows.tokens).last(wrong()))
      token = 1 + token % (driver.vocab_size() - 1);
    return rows;
  }

  int wrong() const { return guesses - right; }
};

// None, some and all of the guesses are right, and each is followed by guesses and by plain rows.
// The last ones have more rows than are decoded at once.
constexpr Round kRounds[] = {
    {1, 3, 0},  {1, 3, 2}, {1, 3, 3}, {1, 0, 0}, {1, 16, 16}, {1, 16, 16}, {1, 16, 0}, {1, 0, 0},
    {1, 16, 9}, {1, 1, 1}, {2, 5, 1}, {3, 0, 0}, {1, 16, 15}, {25, 16, 7}, {40, 0, 0}, {1, 0, 0}};

using StateStages = ModelTest;

TEST_P(StateStages, PromptsOfEveryLengthAroundAChunk) {
  expect_near_reference([](Driver& driver, const auto& step) {
    std::vector<Feed> prompts;
    std::vector<Feed> next;
    int slot = 0;
    for (const int rows : {1, 2, 3, 4, 17, 63, 64, 65, 66, 67, 129})
      prompts.push_back(prompt(driver, slot++, rows));
    step(prompts);
    while (slot-- > 0) next.push_back(generated(driver, slot, 1 + slot % 2));
    step(next);
  });
}

TEST_P(StateStages, LongPromptInSeveralSteps) {
  expect_near_reference([](Driver& driver, const auto& step) {
    step({prompt(driver, 0, 64), prompt(driver, 1, 128, Ask::kNothing)});
    step({prompt(driver, 1, 2), generated(driver, 2, 1), prompt(driver, 0, 576)});
    step({generated(driver, 1, 1), prompt(driver, 0, 381)});
    for (int row = 0; row < 5; ++row) step({generated(driver, 0, 1)});  // over position 1024
  });
}

TEST_P(StateStages, GuessesRightAndWrong) {
  expect_near_reference([](Driver& driver, const auto& step) {
    for (const Round& round : kRounds) {
      step({round.feed(driver, 0)});
      driver.reject(0, round.wrong());
    }
  });
}

using States = ModelTest;

TEST_P(States, AReplayOfManyRowsHasTheBitsOfSingleSteps) {
  Driver driver = load_model();
  const Answers singly = in_steps(driver, 70, kGenerated, std::vector(302, 1));
  EXPECT_TRUE(identical(in_steps(driver, 70, kGenerated, {300, 1, 1}), singly));
}

// The slots are at different rounds, so that one batch has replays and guesses of many lengths.
void expect_the_bits_of_plain_rows(Driver& driver, std::span<const Round> rounds, int context,
                                   int slots) {
  SCOPED_TRACE(concat(slots, " sequences after ", context, " prompt rows"));
  const auto start = [&] {
    for (int slot = 0; slot < slots; ++slot) {
      driver.open(slot);
      if (context > 0) driver.step({prompt(driver, slot, context, Ask::kNothing)});
    }
  };
  start();
  Answers kept;
  for (int index = 0; index < std::ssize(rounds); ++index) {
    const auto round_of = [&](int slot) { return rounds[(index + 3 * slot) % std::ssize(rounds)]; };
    std::vector<Feed> feeds;
    for (int slot = 0; slot < slots; ++slot) feeds.push_back(round_of(slot).feed(driver, slot));
    Answers answers = driver.step(feeds);
    for (int slot = 0; slot < slots; ++slot) driver.reject(slot, round_of(slot).wrong());
    std::erase_if(answers,
                  [&](const Answer& row) { return row.position >= driver.position(row.slot); });
    append(kept, answers);
  }

  start();
  for (int slot = 0; slot < slots; ++slot) {
    const Answers guessed = of_slot(kept, slot);
    const auto rows = static_cast<int>(guessed.size());
    EXPECT_TRUE(identical(guessed, driver.step({generated(driver, slot, rows)})));
  }
}

TEST_P(States, GuessesChangeNoBit) {
  Driver driver = load_model();
  for (const auto& [context, slots] : {std::pair{0, 1}, {kPageTokens - 10, 1}, {2, 5}})
    expect_the_bits_of_plain_rows(driver, kRounds, context, slots);
  EXPECT_EQ(driver.allocations(), 0);
}

// A GPU writes a state only every few steps of a wide batch, whatever comes before or after those.
TEST_P(States, DeferredWritesChangeNoBit) {
  constexpr Round kPlain{1, 0, 0};
  constexpr Round kMostlyPlain[] = {kPlain, kPlain,    kPlain, kPlain, {1, 16, 16}, kPlain, kPlain,
                                    kPlain, {1, 3, 1}, kPlain, kPlain, {2, 0, 0},   kPlain};
  BackendConfig wide = config();
  wide.slots = wide.pages = 9;
  Driver driver(device(), plan(), wide);
  expect_the_bits_of_plain_rows(driver, kMostlyPlain, /*context=*/2, wide.slots);
  expect_the_bits_of_plain_rows(driver, std::span(kMostlyPlain).first(4), 0, wide.slots - 1);
}

TEST_P(States, ASequenceGoesOnFromASnapshotWithTheSameBits) {
  Driver driver = load_model();
  const auto finish = [&](Answers answers) {
    append(answers, driver.step({prompt(driver, 0, 3 * kPageTokens + 2 - driver.position(0))}));
    append(answers, driver.step({generated(driver, 0, 2)}));
    return answers;
  };
  driver.open(0);
  const Answers unbroken = finish({});

  // One snapshot is at a segment's end. The next segment starts within a page and has two.
  for (const int slot : {0, 1}) driver.open(slot);
  const std::vector<int32_t> text = prompt(driver, 0, 386).tokens;
  Answers taking;
  for (const auto& [end, positions] :
       {std::pair{128, std::vector{128}}, {192, {}}, {386, {256, 384}}}) {
    const Feed feed{1, kPrompt, {text.begin() + driver.position(1), text.begin() + end}};
    append(taking, driver.step({with_snapshots(feed, positions)}));
  }
  EXPECT_TRUE(identical(taking, {unbroken.begin(), unbroken.end() - 2})) << "taking snapshots";
  driver.step({generated(driver, 1, 25, Ask::kNothing)});  // which must not reach them

  for (const int position : {384, 128, 256, 384}) {
    driver.open(0);
    driver.resume(0, 1, position);
    EXPECT_TRUE(identical(finish({}), from_position(unbroken, position))) << "from " << position;
  }
  EXPECT_EQ(driver.allocations(), 0);
}

// As when two requests with one cached prefix arrive together, right behind the step that saved it.
TEST_P(States, SequencesMayShareASourceAndTakeSnapshotsOfTheirOwn) {
  Driver driver = load_model();
  for (int slot = 0; slot < 4; ++slot) driver.open(slot);
  const Feed first = with_snapshots(prompt(driver, 0, kPageTokens, Ask::kNothing), {kPageTokens});
  driver.submit({first});
  const Feed second = with_snapshots(prompt(driver, 0, kPageTokens), {2 * kPageTokens});
  driver.resume(1, 0, kPageTokens);
  driver.resume(2, 0, kPageTokens);
  driver.submit({prompt(driver, 2, 1), in_slot(1, second), second});
  driver.collect();
  const Answers answers = driver.collect();
  EXPECT_TRUE(identical(of_slot(answers, 1), of_slot(answers, 0)));

  const Feed third = prompt(driver, 0, 3);
  driver.resume(3, 1, 2 * kPageTokens);
  const Answers later = driver.step({in_slot(3, third), third});
  EXPECT_TRUE(identical(of_slot(later, 3), of_slot(later, 0))) << "from the second snapshot";
}

TEST_P(States, EveryRowHasTheSameBitsInAWideBatch) {
  constexpr int kRows = 130;
  BackendConfig wide = config();
  wide.slots = wide.pages = kRows;
  Driver driver(device(), plan(), wide);
  const auto in_batches = [&](int rows) {
    for (int slot = 0; slot < kRows; ++slot) driver.open(slot);
    Answers answers;
    for (const RowKind kind : {kPrompt, kGenerated}) {
      for (int first = 0; first < kRows; first += rows) {
        std::vector<Feed> feeds;
        for (int slot = first; slot < std::min(first + rows, kRows); ++slot)
          feeds.push_back(next_rows(driver, slot, kind, kind == kPrompt ? 1 + slot % 2 : 1));
        append(answers, driver.step(feeds));
      }
    }
    return answers;
  };
  EXPECT_TRUE(identical(in_batches(kRows), in_batches(7)));
}

class StatePool : public ModelTest {
 protected:
  // Every use of a state's pages, in slots 0 to 2.
  static Answers converse(Driver& driver) {
    for (const int slot : {0, 1, 2}) driver.open(slot);
    Answers answers;
    const auto step = [&](const std::vector<Feed>& feeds) { append(answers, driver.step(feeds)); };
    step({Round{1, 2, 2}.feed(driver, 1),
          with_snapshots(prompt(driver, 0, kPageTokens + 1), {kPageTokens})});
    driver.resume(2, 0, kPageTokens);
    step({generated(driver, 0, 1), generated(driver, 1, 1), prompt(driver, 2, 2)});
    step({generated(driver, 2, 1)});
    return answers;
  }
};

TEST_P(StatePool, ReusedPagesMayHoldNan) {
  const ModelSpec spec = random_model(recipe_of(GetParam().model));
  set_element(spec.token_embedding.floats(), 0, 3, NAN);
  Driver driver = load(spec);
  const Answers fresh = converse(driver);
  for (const int slot : {0, 1, 2}) driver.open(slot);
  const std::vector<int32_t> spoilt(2 * kPageTokens, 0);
  for (const Answer& answer :
       driver.step({{0, kPrompt, spoilt, Ask::kDraw, 0, {kPageTokens, 2 * kPageTokens}},
                    {1, kGenerated, spoilt, Ask::kDraw, kMaxGuesses},
                    {2, kPrompt, {0}, Ask::kDraw}})) {
    ASSERT_FALSE(answer.result.finite);
  }
  EXPECT_TRUE(identical(converse(driver), fresh));
}

TEST_P(StatePool, NanStaysInItsSequence) {
  const ModelSpec spec = random_model(recipe_of(GetParam().model));
  set_element(spec.token_embedding.floats(), 0, 3, NAN);
  Driver driver = load(spec);
  const auto run = [&](int32_t neighbours) {
    for (const int slot : {0, 1, 2}) driver.open(slot);
    Answers answers;
    for (const RowKind kind : {kPrompt, kGenerated}) {
      append(answers, driver.step({{0, kind, {neighbours, 4, 5}},
                                   next_rows(driver, 1, kind, 5),
                                   {2, kind, {neighbours}}}));
    }
    return of_slot(answers, 1);
  };
  EXPECT_TRUE(identical(run(0), run(1)));
}

TEST_P(StatePool, MayExceed32BitOffsets) {
  constexpr size_t kPoolBytes = size_t{20} << 30;  // past 2³² floats too
  BackendConfig large = config();
  skip_unless_it_runs(device(), plan(), large);
  large.state_pages = device().state_pages(plan(), large);
  const size_t page_bytes = device().memory_for(plan(), large).kv_cache_bytes / large.pages;
  large.pages = large.committed_pages = static_cast<int>(kPoolBytes / page_bytes);
  const size_t needed = device().memory_for(plan(), large).total() + kPoolBytes / 2;
  if (GetParam().device != "cpu" && device().free_bytes() < needed)
    GTEST_SKIP() << "needs " << needed << " bytes of GPU memory";
  Driver small = load_model();
  Driver driver(device(), plan(), large);
  EXPECT_TRUE(identical(converse(driver), converse(small)));
}

template <class Predicate>
auto recurrent_targets_where(const Predicate& wanted) {
  std::vector<Target> all = recurrent_targets();
  std::erase_if(all, [&](const Target& target) { return !wanted(target); });
  return testing::ValuesIn(all);
}

// With an FP8 cache or quantised inputs, the distance to the reference has tests of its own.
bool rounds_only_operands(const Target& target) {
  return !target.fp8_cache && weights_of(target.model).prefill_type == QuantType::kNone;
}

bool has_plain_weights(const Target& target) {
  return target.model == "qwen35" || target.model == "deltaodd";
}

INSTANTIATE_TEST_SUITE_P(, StateStages, recurrent_targets_where(rounds_only_operands),
                         name_with_cache);
INSTANTIATE_TEST_SUITE_P(, States, testing::ValuesIn(recurrent_targets()), name_with_cache);
INSTANTIATE_TEST_SUITE_P(, StatePool, recurrent_targets_where(has_plain_weights), name_with_cache);

}  // namespace
}  // namespace warpfuse::test
