// Drafts behind the public Engine, on a fake device.
#include <gmock/gmock.h>

#include <numeric>

#include "expectations.h"
#include "fake_device.h"

namespace warpfuse {
namespace {

constexpr int kPassage = 250;

TokenIds passage() {
  TokenIds tokens(kPassage);
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

int32_t copy_the_passage(std::span<const int32_t> sequence) {
  return sequence[sequence.size() - kPassage];
}

int generated_rows(const FakeModel& model) {
  int rows = 0;
  for (const FakeModel::StepRows& step : model.step_rows) rows += step.generated;
  return rows;
}

TEST(Speculation, CopiesAPassageInFewSteps) {
  for (const bool asynchronous : {false, true}) {
    FakeModel model{.next_token = copy_the_passage, .asynchronous = asynchronous};
    const Completion copy =
        model.engine({.speculate = 7}).complete(passage(), {.max_tokens = kPassage});
    EXPECT_EQ(copy.token_ids, passage());
    EXPECT_LT(model.submitted_steps, kPassage / 8 + 8);
    EXPECT_EQ(copy.speculated_tokens, kPassage - model.submitted_steps);
    EXPECT_EQ(generated_rows(model), kPassage - 1) << "no draft passes max_tokens";
  }
}

TEST(Speculation, AStopInsideADraftEndsTheOutputThere) {
  for (int32_t eos = 20; eos < 30; ++eos) {
    FakeModel model{.next_token = copy_the_passage, .generation = {.eos_tokens = {eos}}};
    const Completion copy = model.engine({.speculate = 7}).complete(passage());
    EXPECT_EQ(copy.token_ids.size(), eos + 1);
    EXPECT_EQ(copy.finish_reason, FinishReason::kStop);
  }
}

// With four tokens, any three have soon come up before, and most drafts miss.
int32_t babble(std::span<const int32_t> sequence) { return FakeModel::hash_of(sequence) % 4; }

TEST(Speculation, MissesChangeNothingAndSoonStop) {
  constexpr int kTokens = 1000;
  const TokenIds prompt = {0, 1, 2, 3};
  FakeModel plain{.next_token = babble};
  FakeModel drafting{.next_token = babble};
  EXPECT_EQ(drafting.engine({.speculate = 7}).complete(prompt, {.max_tokens = kTokens}).token_ids,
            plain.engine().complete(prompt, {.max_tokens = kTokens}).token_ids);
  EXPECT_GT(generated_rows(drafting), generated_rows(plain));
  EXPECT_LT(generated_rows(drafting), kTokens * 105 / 100);
}

TEST(Speculation, ARowAfterAWrongGuessMayOverflow) {
  constexpr int32_t kChanged = 30;
  FakeModel model{.next_token = [](std::span<const int32_t> sequence) {
    if (sequence.size() > kPassage && sequence.back() == kChanged) return FakeModel::kOverflow;
    return copy_the_passage(sequence) == kChanged ? kPassage : copy_the_passage(sequence);
  }};
  TokenIds edited = passage();
  edited[kChanged] = kPassage;
  EXPECT_EQ(model.engine({.speculate = 7}).complete(passage(), {.max_tokens = kPassage}).token_ids,
            edited);
}

TEST(Speculation, DraftsNeverCostASecondPassOverTheWeights) {
  FakeModel model{.next_token = copy_the_passage};
  Engine engine = model.engine({.speculate = 31});
  const std::vector<Prompt> prompts(10, passage());
  for (Stream& stream :
       engine.stream_all(prompts, std::vector<SamplingParams>{{.max_tokens = kPassage}})) {
    EXPECT_EQ(stream.completion().token_ids, passage());
  }
  engine.close();
  EXPECT_EQ(std::ranges::max(model.step_rows, {}, &FakeModel::StepRows::generated).generated,
            kDecodeRows);
}

TEST(Speculation, PenaltiesCountOnlyTheDrawsThatAreKept) {
  // Undoes the fake's penalty, which adds the number of earlier draws. Every 20th token differs.
  FakeModel model{.next_token = [](std::span<const int32_t> sequence) {
    const int drawn = static_cast<int>(sequence.size()) - kPassage;
    return drawn % 20 == 19 ? 1 : (copy_the_passage(sequence) - drawn + 300) % 300;
  }};
  const SamplingParams params{.max_tokens = 100, .presence_penalty = 1};
  const Completion drafted = model.engine({.speculate = 7}).complete(passage(), params);
  EXPECT_EQ(drafted.token_ids,
            model.engine({.speculate = 0}).complete(passage(), params).token_ids);
  EXPECT_GT(drafted.speculated_tokens, 30);
  EXPECT_GT(drafted.drafted_tokens, drafted.speculated_tokens);
}

TEST(Speculation, IsOnByDefaultAndReportsItsAcceptance) {
  FakeModel model{.next_token = copy_the_passage, .speculate = std::nullopt};
  Engine engine = model.engine();
  EXPECT_EQ(engine.info().drafter, "lookup");
  const Completion copy = engine.complete(passage(), {.max_tokens = kPassage});
  EXPECT_EQ(copy.token_ids, passage());
  EXPECT_GT(copy.speculated_tokens, 0);
  EXPECT_EQ(copy.drafted_tokens, copy.speculated_tokens);
  engine.complete(passage(), {.max_tokens = 1});  // the stats are from between two steps
  EXPECT_EQ(engine.stats().drafted_tokens, copy.drafted_tokens);
  EXPECT_EQ(engine.stats().speculated_tokens, copy.speculated_tokens);
  EXPECT_EQ(model.engine({.speculate = 0}).info().drafter, "none");
}

TEST(Speculation, TheLengthOfADraftHasLimits) {
  for (const int length : {-1, 32}) {
    expect_error([&] { FakeModel().engine({.speculate = length}); }, {"speculate", "0 to 31"});
  }
}

}  // namespace
}  // namespace warpfuse
