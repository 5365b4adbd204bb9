// What a scheduler under load relies on: wide batches, a growing pool, windows and resuming.
#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/fixture.h"

namespace warpfuse::test {
namespace {

using WideBatch = ModelTest;

// Each sequence has a page of its own behind a shared one, and a length of its own.
TEST_P(WideBatch, EveryRowHasTheSameBitsAtAnyWidth) {
  constexpr int kRows = 256;
  BackendConfig wide = config();
  wide.slots = kRows;
  wide.pages = kRows + 1;
  Driver driver(device(), plan(), wide);
  for (int slot = 0; slot < kRows; ++slot) driver.open(slot);
  driver.place(0, {kRows});
  driver.step({prompt(driver, 0, kPageTokens, Ask::kNothing)});

  const auto rewind = [&](int slot, int own_rows) {
    const bool shares = slot % 3 == 0;
    driver.place(slot, shares ? std::vector{kRows, slot} : std::vector{slot},
                 (shares ? kPageTokens : 0) + own_rows);
  };
  std::vector<Feed> prompts;
  for (int slot = 0; slot < kRows; ++slot) {
    rewind(slot, 0);
    prompts.push_back(prompt(driver, slot, 1 + slot % 2, Ask::kNothing));
  }
  driver.step(prompts);

  const auto decode = [&](int first, int rows) {
    std::vector<Feed> feeds;
    for (int slot = first; slot < first + rows; ++slot) {
      rewind(slot, 1 + slot % 2);
      feeds.push_back(generated(driver, slot, 1));
    }
    return driver.step(feeds);
  };
  const Answers all = decode(0, kRows);
  for (const int rows : {1, 2, 8, 33, 128}) {
    for (const int first : {0, (kRows - rows) / 2, kRows - rows}) {
      EXPECT_TRUE(identical(decode(first, rows), {all.begin() + first, all.begin() + first + rows}))
          << rows << " rows from slot " << first;
    }
  }
}

class Load : public BackendTest {
 protected:
  BackendConfig with_pages(int pages, int committed) const {
    BackendConfig changed = config();
    changed.pages = pages;
    changed.committed_pages = committed;
    return changed;
  }
};

TEST_P(Load, ThePoolGrowsUpToItsLimitAndNeverShrinks) {
  Driver driver(device(), random_model({}), with_pages(3000, 2));
  int pages = driver.backend().grow(0);
  EXPECT_GE(pages, 2);
  for (const int wanted : {1, 3, 700, 5, 3000}) {
    const int before = std::exchange(pages, driver.backend().grow(wanted));
    EXPECT_GE(pages, std::max(wanted, before));
    EXPECT_LE(pages, 3000);
  }
}

TEST_P(Load, GrowingUnderAStepInFlightKeepsWhatWasWritten) {
  const auto run = [&](int committed) {
    Driver driver(device(), random_model({}), with_pages(3000, committed));
    driver.open(0);
    driver.place(0, {0});
    driver.submit({prompt(driver, 0, kPageTokens)});
    driver.place(0, {0, 2999}, kPageTokens);
    driver.submit({generated(driver, 0, 3)});
    Answers answers = driver.collect();
    append(answers, driver.collect());
    return answers;
  };
  EXPECT_TRUE(identical(run(0), run(3000)));
}

// Another sequence takes the released pages, and fills them with NaN.
TEST_P(Load, PagesOutOfTheWindowAreNeverRead) {
  const ModelSpec spec = random_model({.windows = {40, kPageTokens + 1}});
  set_element(spec.token_embedding.floats(), 0, 3, NAN);
  const auto run = [&](bool spoil) {
    Driver driver = load(spec);
    for (const int slot : {0, 1}) driver.open(slot);
    driver.place(0, {1, 2, 3, 4});
    driver.step({prompt(driver, 0, 3 * kPageTokens, Ask::kNothing)});
    if (spoil) {
      driver.place(1, {1, 2});
      driver.step({{1, RowKind::kPrompt, std::vector(2 * kPageTokens, 0), Ask::kNothing}});
    }
    Answers answers = driver.step({generated(driver, 0, 2)});
    append(answers, driver.step({prompt(driver, 0, 50)}));
    return answers;
  };
  EXPECT_TRUE(identical(run(true), run(false)));
}

TEST_P(Load, AReplayedSequenceDrawsAsIfItHadNeverStopped) {
  constexpr int kBefore = 300;  // more generated rows than are decoded at once
  const SamplerSettings settings{.temperature = 0.8F,
                                 .repetition_penalty = 1.3F,
                                 .presence_penalty = 0.5F,
                                 .frequency_penalty = 0.7F,
                                 .seed = 3,
                                 .logprobs = 0};
  Driver driver = load(random_model({.windows = {0, 40}}));
  Feed start = prompt(driver, 0, 9, Ask::kDraw);
  const auto draw = [&](int slot, Answers answers, size_t count) {
    while (answers.size() < count) {
      append(answers, driver.step({{slot, RowKind::kGenerated, {kSampledToken}, Ask::kDraw}}));
    }
    return answers;
  };
  driver.open(0, settings, {}, start.tokens);
  const Answers unbroken = draw(0, driver.step({start}), kBefore + 20);

  std::vector<int32_t> drawn;
  for (int index = 0; index < kBefore; ++index) drawn.push_back(unbroken[index].result.token);
  driver.open(1, settings, {}, start.tokens, drawn);
  driver.step({{1, RowKind::kPrompt, start.tokens, Ask::kNothing}});
  const Answers resumed = draw(1, driver.step({{1, RowKind::kGenerated, drawn, Ask::kDraw}}), 20);
  EXPECT_TRUE(identical(resumed, {unbroken.begin() + kBefore, unbroken.end()}));
}

// One small model for each type of weights and of cache.
std::vector<Target> wide_targets() {
  std::vector<Target> all = targets_with_models();
  for (const auto& more : {targets_with_quantized_models(), fp8_cache_targets_with_models()}) {
    all.insert(all.end(), more.begin(), more.end());
  }
  const std::vector<std::string> models = {
      "gpt2",          "qwen2",        "qwen3",  "int4g128_llama",
      "int8g64_qwen2", "fp8g64_qwen3", "gemma4", "int4g64_gemma4e2b"};
  std::erase_if(all,
                [&](const Target& each) { return std::ranges::count(models, each.model) == 0; });
  return all;
}

INSTANTIATE_TEST_SUITE_P(, WideBatch, testing::ValuesIn(wide_targets()), name_with_cache);
INSTANTIATE_TEST_SUITE_P(, Load, testing::ValuesIn(targets()), testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfuse::test
