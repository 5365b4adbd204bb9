// Requests whose tokens a callback restricts.
#include <gmock/gmock.h>

#include <cmath>
#include <latch>

#include "expectations.h"
#include "fake_device.h"
#include "model/token_mask.h"
#include "on_device.h"

namespace warpfuse {
namespace {

// Allows the tokens for which allows(output, token) holds.
template <class Allows>
TokenMask mask_of(Allows allows) {
  return [allows](std::span<const int32_t> output, std::span<uint32_t> allowed) {
    for (int32_t token = 0; token < std::ssize(allowed) * kMaskWordBits; ++token) {
      if (allows(output, token)) allowed[token / kMaskWordBits] |= mask_bit(token);
    }
  };
}

// Each token's last digit is one more than that of the token before it.
bool counts_up(std::span<const int32_t> output, int32_t token) {
  return token % 10 == (output.empty() ? 0 : (output.back() + 1) % 10);
}

void expect_counting(const TokenIds& output, size_t size) {
  ASSERT_EQ(output.size(), size);
  for (size_t index = 0; index < size; ++index) EXPECT_EQ(output[index] % 10, index % 10);
}

TEST(Mask, IsAskedOnceForEachDrawAndLeavesOthersAlone) {
  FakeModel model;
  Engine engine = model.engine({.speculate = 4});
  int calls = 0;
  const TokenMask counted = [&](auto output, auto allowed) {
    EXPECT_EQ(std::ssize(output), calls++);
    mask_of(counts_up)(output, allowed);
  };
  const std::vector<Prompt> prompts = {kPrompt, some_tokens(3000), kPrompt};
  const std::vector<SamplingParams> params = {{.max_tokens = 60},
                                              {.max_tokens = 25, .mask = counted},
                                              {.max_tokens = 9, .mask = mask_of(counts_up)}};
  std::vector<Stream> streams = engine.stream_all(prompts, params);
  EXPECT_EQ(streams[0].completion().token_ids, FakeModel::continuation(kPrompt, 60));
  expect_counting(streams[1].completion().token_ids, 25);
  expect_counting(streams[2].completion().token_ids, 9);
  EXPECT_EQ(calls, 25);
}

TEST(MinTokens, BansStopTokensForExactlyThatManyDraws) {
  // Every other token would be a stop token. With the next id in its place, drafts hit.
  constexpr int32_t kStop = 8;
  const auto alternate = [](auto sequence) { return sequence.back() == 1 ? kStop : 1; };
  for (const int speculate : {0, 7}) {
    FakeModel model{.next_token = alternate, .generation = {.eos_tokens = {kStop + 1}}};
    Engine engine = model.engine({.speculate = speculate});
    int speculated = 0;
    for (int fewest = 0; fewest < 40; ++fewest) {
      const Completion output = engine.complete(
          kPrompt,
          {.ignore_eos = fewest % 3 == 0, .min_tokens = fewest, .stop_token_ids = {kStop}});
      TokenIds expected;
      for (int pair = 0; pair <= fewest / 2; ++pair)
        expected.insert(expected.end(), {1, kStop + 2});
      expected.back() = kStop;
      EXPECT_EQ(output.token_ids, expected);
      EXPECT_EQ(output.finish_reason, FinishReason::kStop);
      speculated += output.speculated_tokens;
    }
    EXPECT_EQ(speculated > 0, speculate > 0);
  }
}

TEST(MinTokens, GivesWayToAConstraintThatAllowsOnlyTheEnd) {
  FakeModel model{.next_token = [](auto) { return 8; }, .generation = {.eos_tokens = {8}}};
  const auto two_tokens = [](auto output, int32_t token) {
    return token == 8 || output.size() < 2;
  };
  EXPECT_EQ(
      model.engine().complete(kPrompt, {.mask = mask_of(two_tokens), .min_tokens = 5}).token_ids,
      (TokenIds{9, 9, 8}));
}

TEST(MinTokens, RaisesTheDefaultLimitAndKeepsToAGivenOne) {
  FakeModel model;
  Engine engine = model.engine();
  EXPECT_EQ(engine.complete(kPrompt, {.min_tokens = 300}).token_ids.size(), 300);
  expect_error([&] { engine.complete(kPrompt, {.max_tokens = 4, .min_tokens = 5}); },
               {"min_tokens is 5", "max_tokens, 4"});
  expect_error([&] { engine.complete(kPrompt, {.min_tokens = -1}); },
               {"min_tokens must be 0 or more"});
  expect_error([&] { engine.complete(kPrompt, {.stop_token_ids = {300}}); },
               {"stop_token_ids has the token id 300"});
}

TEST(Mask, ThatIsSlowHoldsUpOnlyItsOwnRequest) {
  FakeModel model;
  Engine engine = model.engine();
  std::latch asked(1), released(1);
  const TokenMask slow = [&](auto output, auto allowed) {
    if (output.size() == 2) asked.count_down(), released.wait();
    mask_of(counts_up)(output, allowed);
  };
  Stream held = engine.stream(kPrompt, {.max_tokens = 5, .mask = slow});
  asked.wait();
  EXPECT_EQ(engine.complete(kPrompt).token_ids, FakeModel::continuation(kPrompt, 256));
  expect_counting(engine.complete(kPrompt, {.mask = mask_of(counts_up)}).token_ids, 256);
  released.count_down();
  expect_counting(held.completion().token_ids, 5);
}

TEST(Mask, ARequestRunsAheadOnlyWithoutOne) {
  FakeModel model;
  Engine engine = model.engine();
  // The rows ahead of a prompt's last may start before the first mask, and this prompt has none.
  engine.complete(TokenIds{5}, {.max_tokens = 10, .mask = mask_of(counts_up)});
  EXPECT_EQ(model.most_in_flight, 1);
  EXPECT_EQ(engine.complete(kPrompt, {.max_tokens = 10}).token_ids,
            FakeModel::continuation(kPrompt, 10));
  EXPECT_EQ(model.most_in_flight, 2);
}

TEST(Mask, ThatAllowsNoTokenOfTheVocabularyStopsTheRequest) {
  FakeModel model;
  Engine engine = model.engine();
  for (const size_t size : {0, 4}) {
    const Completion completion =
        engine.complete(kPrompt, {.mask = mask_of([&](auto output, int32_t token) {
                                    return output.size() < size || token >= FakeModel::kVocabSize;
                                  })});
    EXPECT_EQ(completion.token_ids, FakeModel::continuation(kPrompt, static_cast<int>(size)));
    EXPECT_EQ(completion.finish_reason, FinishReason::kStop);
  }
}

TEST(Mask, ThatThrowsOrMeetsOnlyBansFailsItsOwnRequest) {
  FakeModel model;
  Engine engine = model.engine();
  Stream bystander = engine.stream(kPrompt, {.max_tokens = 500});
  const TokenMask throwing = [](auto, auto) { throw std::domain_error("no grammar"); };
  expect_error<std::domain_error>([&] { engine.complete(kPrompt, {.mask = throwing}); },
                                  {"no grammar"});
  const TokenMask seven = mask_of([](auto, int32_t token) { return token == 7; });
  expect_error([&] { engine.complete(kPrompt, {.logit_bias = {{7, kBanned}}, .mask = seven}); },
               {"logit_bias bans every token"});
  EXPECT_EQ(bystander.completion().token_ids, FakeModel::continuation(kPrompt, 500));
}

class Masked : public OnDevice {};

TEST_P(Masked, DrawsAreAllowedAndTheSameInABatch) {
  Engine engine = load();
  std::vector<Prompt> prompts;
  std::vector<SamplingParams> params;
  for (int index = 0; index < 8; ++index) {
    prompts.emplace_back(tokens(5 + 20 * index, index));
    params.push_back({.max_tokens = 15,
                      .temperature = index % 3,
                      .top_k = 4,
                      .repetition_penalty = 1.2F,
                      .seed = index,
                      .mask = index % 2 == 0 ? mask_of(counts_up) : nullptr});
  }
  std::vector<Stream> streams = engine.stream_all(prompts, params);
  for (int index = 0; index < 8; ++index) {
    const TokenIds together = streams[index].completion().token_ids;
    if (params[index].mask) expect_counting(together, 15);
    EXPECT_EQ(engine.complete(prompts[index], params[index]).token_ids, together);
  }
}

TEST_P(Masked, AMaskActsAsBansDoAndKeepsTheBiases) {
  Engine engine = load();
  SamplingParams masked{.max_tokens = 30,
                        .temperature = 1,
                        .top_p = 0.9F,
                        .logit_bias = {{3, 2}, {4, 100}},
                        .seed = 1,
                        .logprobs = 2};
  SamplingParams banned = masked;
  masked.mask = mask_of([](auto, int32_t token) { return token % 3 == 0; });
  for (int32_t token = 0; token < kVocabSize; ++token) {
    if (token % 3 != 0) banned.logit_bias[token] = kBanned;
  }
  const Completion expected = engine.complete(tokens(9, 1), banned);
  const Completion actual = engine.complete(tokens(9, 1), masked);
  EXPECT_EQ(actual.token_ids, expected.token_ids);
  EXPECT_EQ(actual.top_logprobs, expected.top_logprobs);
}

INSTANTIATE_TEST_SUITE_P(Engine, Masked, testing::Values("cpu", "cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace warpfuse
