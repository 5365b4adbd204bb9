// What an engine tells besides tokens: a prompt's scores, its own load, and a token's bytes.
#include <gmock/gmock.h>

#include <algorithm>
#include <thread>

#include "expectations.h"
#include "fake_device.h"
#include "on_device.h"

namespace warpfuse {
namespace {

TEST(PromptLogprobs, ComeWithTheFirstEventAndChangeNoToken) {
  FakeModel model;
  Engine engine = model.engine({.speculate = 3});
  for (const int size : {1, 2, 3000}) {
    const TokenIds prompt = some_tokens(size);
    engine.complete(prompt, {.max_tokens = 1});  // the prefix cache must not hide any row
    for (const int count : {0, 1, 5}) {
      Stream stream = engine.stream(prompt, {.max_tokens = count, .prompt_logprobs = true});
      EXPECT_EQ(stream.next().value_or(Event{}).prompt_logprobs, engine.score(prompt));
      while (const auto event = stream.next())
        EXPECT_THAT(event->prompt_logprobs, testing::IsEmpty());
      const Completion completion = stream.completion();
      EXPECT_EQ(completion.prompt_logprobs, engine.score(prompt));
      EXPECT_EQ(completion.token_ids, FakeModel::continuation(prompt, count));
      EXPECT_EQ(completion.finish_reason, FinishReason::kLength);
    }
  }
}

TEST(NextAll, GivesEveryTokenThatIsReady) {
  FakeModel model;
  Engine engine = model.engine();
  model.allow_steps(4);
  Stream stream = engine.stream(kPrompt, {.max_tokens = 10, .logprobs = 0});
  model.wait_until_held();
  EXPECT_EQ(stream.next_all()->token_ids, FakeModel::continuation(kPrompt, 4));
  model.allow_steps(FakeModel::kUnlimited);
  stream.completion();
  EXPECT_EQ(stream.next_all()->logprobs.size(), 6);
  EXPECT_FALSE(stream.next_all());
}

TEST(Stats, CountRequestsAndPagesUntilAllAreBack) {
  FakeModel model;
  Engine engine = model.engine({.max_batch = 2});
  model.allow_steps(3);
  const std::vector<Prompt> prompts(3, kPrompt);
  const SamplingParams params{.max_tokens = 200};
  std::vector<Stream> streams = engine.stream_all(prompts, {&params, 1});
  model.wait_until_held();
  EXPECT_THAT(engine.stats(), testing::FieldsAre(2, 1, 2 * kPageTokens, 2 * kPageTokens, 0, 0, 0));
  streams.clear();
  model.allow_steps(FakeModel::kUnlimited);
  while (engine.stats().running > 0) std::this_thread::yield();
  EXPECT_THAT(engine.stats(), testing::FieldsAre(0, 0, 0, testing::Le(3 * kPageTokens), 0, 0, 0));
  engine.close();
  expect_error<Error>([&] { engine.stats(); }, {"closed"});
}

TEST(Tokens, HaveTheirTrueBytesAndPlainRangesStayText) {
  FakeModel model;
  model.tokenizer = word_tokenizer();
  Engine engine = model.engine();
  EXPECT_EQ(engine.token_bytes(word_tokens::kHello), " hello");
  EXPECT_EQ(engine.token_bytes(word_tokens::byte(0xe2)), "\xe2");
  EXPECT_EQ(engine.token_bytes(word_tokens::kEos), "</s>");
  EXPECT_EQ(engine.token_bytes(299), "");
  expect_error([&] { engine.token_bytes(300); }, {"out of range"});
  EXPECT_THAT(engine.tokenize_mixed("</s></s>", {{{0, 1}}}),
              testing::ElementsAre('<', '/', 's', '>', word_tokens::kEos));
}

class PromptAlternatives : public OnDevice {};

TEST_P(PromptAlternatives, AreTheBestOfEachRow) {
  Engine engine = load();
  const TokenIds prompt = tokens(70, 1);
  const Completion completion = engine.complete(
      prompt, {.max_tokens = 3, .logit_bias = {{5, 50}}, .logprobs = 2, .prompt_logprobs = true});
  EXPECT_THAT(completion.token_ids, testing::ElementsAre(5, 5, 5));
  EXPECT_EQ(completion.prompt_logprobs, engine.score(prompt));
  ASSERT_EQ(completion.prompt_top_logprobs.size(), prompt.size() - 1);
  const std::vector<float> logits = engine.logits(prompt);
  for (size_t row = 0; row + 1 < prompt.size(); ++row) {
    const auto each = std::span(logits).subspan(row * kVocabSize, kVocabSize);
    ASSERT_EQ(completion.prompt_top_logprobs[row].size(), 2);
    const auto [token, logprob] = completion.prompt_top_logprobs[row].front();
    EXPECT_EQ(token, std::ranges::max_element(each) - each.begin());
    EXPECT_NEAR(logprob - completion.prompt_logprobs[row], each[token] - each[prompt[row + 1]],
                1e-4);
  }
}

INSTANTIATE_TEST_SUITE_P(Engine, PromptAlternatives, testing::Values("cpu", "cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace warpfuse
