// The Engine on the real back ends, with a small random model.
#include <gmock/gmock.h>

#include <cmath>

#include "expectations.h"
#include "on_device.h"
#include "support/allocation_counter.h"

namespace warpfuse {
namespace {

constexpr auto kForever = std::chrono::milliseconds::max();

struct Mix {
  std::vector<Prompt> prompts;
  std::vector<SamplingParams> params;
};

// Every option and its extremes, with prompts that end around the edges of pages and chunks.
Mix mixed_requests(int max_tokens) {
  Mix mix{.params = {
              {},
              {.temperature = 1e-30F},
              {.temperature = 1, .top_p = 1e-9F},
              {.temperature = 1, .top_k = 100'000},
              {.temperature = 0.8F, .top_k = 40, .top_p = 0.9F, .min_p = 0.01F},
              {.temperature = 1, .repetition_penalty = 1.5F, .presence_penalty = 1},
              {.frequency_penalty = 2, .logit_bias = {{3, 4}, {4, -INFINITY}}},
              {.temperature = 2, .stop = {"a string that is never generated"}},
          }};
  for (const int size : {1, 127, 128, 129, 300, 2, 257, 40}) {
    SamplingParams& params = mix.params[mix.prompts.size()];
    params.max_tokens = max_tokens + size % 5;
    params.seed = size;
    params.logprobs = size % 2 == 0 ? kMaxTopLogprobs : 1;
    mix.prompts.emplace_back(tokens(size, size));
  }
  return mix;
}

// One engine runs the requests singly and then together, and another runs them together.
void expect_the_same_in_any_company(Engine roomy, Engine other) {
  const Mix mix = mixed_requests(12);
  std::vector<Completion> alone;
  for (size_t index = 0; index < mix.prompts.size(); ++index) {
    alone.push_back(roomy.complete(mix.prompts[index], mix.params[index]));
  }
  for (Engine* engine : {&roomy, &other}) {
    std::vector<Stream> streams = engine->stream_all(mix.prompts, mix.params);
    for (size_t index = 0; index < streams.size(); ++index) {
      const Completion together = streams[index].completion();
      EXPECT_EQ(together.token_ids, alone[index].token_ids) << index;
      EXPECT_EQ(together.logprobs, alone[index].logprobs) << index;
      EXPECT_EQ(together.top_logprobs, alone[index].top_logprobs) << index;
    }
  }
}

TEST_P(OnDevice, ARequestGivesTheSameAloneBatchedOrQueued) {
  expect_the_same_in_any_company(load(),
                                 load({.max_batch = 3, .kv_cache_tokens = 4 * kPageTokens}));
}

TEST_P(OnDevice, ExpertsGiveTheSameAloneBatchedQueuedOrDrafted) {
  const test::Sizes sizes{kVocabSize, 64, 72, 2, 1, 32, 2, 512};
  const ModelSpec recurrent =
      test::random_model(test::qwen35_moe_like(sizes, {1, 2, 16, 16}, {24, 4, 32}));
  const ModelSpec windowed = test::random_model(test::gpt_oss_like(sizes, 128, {8, 2, 64}));
  for (const auto& [spec, precision] : {std::pair{recurrent, "int4"}, {windowed, "bf16"}}) {
    expect_the_same_in_any_company(
        load({.precision = precision}, spec),
        load({.precision = precision, .max_batch = 3, .speculate = 4}, spec));
  }
}

TEST_P(OnDevice, ExtremeFiltersAreGreedy) {
  Engine engine = load();
  const TokenIds greedy = engine.complete(tokens(5, 1), {.max_tokens = 20}).token_ids;
  for (SamplingParams params : std::vector<SamplingParams>{{.temperature = 1e-30F},
                                                           {.temperature = 1, .top_k = 1},
                                                           {.temperature = 1, .top_p = 0},
                                                           {.temperature = 1, .min_p = 1}}) {
    params.max_tokens = 20;
    EXPECT_EQ(engine.complete(tokens(5, 1), params).token_ids, greedy);
  }
}

TEST_P(OnDevice, WithoutASeedDrawsAreFresh) {
  Engine engine = load();
  const SamplingParams params{.max_tokens = 20, .temperature = 1};
  EXPECT_NE(engine.complete(tokens(5, 1), params).token_ids,
            engine.complete(tokens(5, 1), params).token_ids);
}

TEST_P(OnDevice, ThePenaltiesSeeThePromptAndTheOutput) {
  Engine engine = load({}, test::model_with_logits(std::vector<float>{-1, -1.5F, -1.75F, -9}));
  const auto output = [&](SamplingParams params) {
    params.max_tokens = 5;
    return engine.complete(TokenIds{0, 0, 0}, params).token_ids;
  };
  EXPECT_THAT(output({.repetition_penalty = 2}), testing::ElementsAre(1, 2, 0, 0, 0));
  EXPECT_THAT(output({.presence_penalty = 1}), testing::ElementsAre(0, 1, 2, 0, 0));
  EXPECT_THAT(output({.frequency_penalty = 1}), testing::ElementsAre(0, 1, 2, 0, 1));
}

TEST_P(OnDevice, GenerationAgreesWithLogitsAndScoresOnBothPaths) {
  Engine engine = load({.precision = "fp32"});
  TokenIds sequence = tokens(250, 1);
  const Completion completion = engine.complete(sequence, {.max_tokens = 20, .logprobs = 2});
  sequence.insert(sequence.end(), completion.token_ids.begin(), completion.token_ids.end());
  for (const bool decode_path : {false, true}) {
    const std::vector<float> logits = engine.logits(sequence, {.decode_path = decode_path});
    const std::vector<float> scores = engine.score(sequence, {.decode_path = decode_path});
    for (size_t index = 0; index < 20; ++index) {
      const auto row = std::span(logits).subspan((249 + index) * kVocabSize, kVocabSize);
      const int32_t token = completion.token_ids[index];
      EXPECT_EQ(std::ranges::max_element(row) - row.begin(), token);
      EXPECT_NEAR(scores[249 + index], completion.logprobs[index], 1e-4);
      ASSERT_EQ(completion.top_logprobs[index].size(), 2);
      EXPECT_EQ(completion.top_logprobs[index][0], std::pair(token, completion.logprobs[index]));
    }
  }
}

TEST_P(OnDevice, PagesThatHeldNanServeTheNextRequest) {
  const ModelSpec spec = small_model();
  test::set_element(spec.token_embedding.floats(), 7, 0, NAN);
  Engine engine = load({.kv_cache_tokens = kPageTokens}, spec);
  const SamplingParams params{.max_tokens = 8, .logit_bias = {{7, -INFINITY}}, .logprobs = 0};
  const Completion before = engine.complete(TokenIds{1, 2}, params);
  expect_error<ModelError>([&] { engine.complete(TokenIds(100, 7)); }, {"dtype=\"bf16\""});
  EXPECT_EQ(engine.complete(TokenIds{1, 2}, params).logprobs, before.logprobs);
}

TEST_P(OnDevice, TheLargestBatchWithLogprobsFitsAndAPaddingIdBreaksNothing) {
  Engine engine = load({.max_batch = 40});
  const std::vector<Prompt> prompts(40, tokens(3, 1));
  const SamplingParams params{
      .max_tokens = 4, .logit_bias = {{kVocabSize - 1, 100}}, .logprobs = kMaxTopLogprobs};
  for (Stream& stream : engine.stream_all(prompts, {&params, 1})) {
    const Completion completion = stream.completion();
    EXPECT_EQ(completion.token_ids, TokenIds(4, kVocabSize - 1));
    EXPECT_EQ(completion.text, "");
    EXPECT_EQ(completion.top_logprobs.back().size(), kMaxTopLogprobs);
  }
}

TEST_P(OnDevice, ClosingDuringGenerationEndsItsStreams) {
  Engine engine = load();
  Stream stream = engine.stream(tokens(3, 1), {.max_tokens = 2000});
  ASSERT_TRUE(stream.next());
  engine.close();
  EXPECT_TRUE(stream.wait_for_end(std::chrono::milliseconds(0)));
}

TEST_P(OnDevice, StepsAllocateNothing) {
  Engine engine = load({.max_batch = 3, .kv_cache_tokens = 8 * kPageTokens, .speculate = 4});
  // Waits for the thread of the loop to be up, since under a sanitizer its start allocates.
  engine.complete(TokenIds{1}, {.max_tokens = 1});
  // Gives the allocations from the call on, and from its return on, as requests join and leave.
  const auto count = [&](int max_tokens) {
    const Mix mix = mixed_requests(max_tokens);
    const uint64_t at_call = test::host_allocations();
    std::vector<Stream> streams = engine.stream_all(mix.prompts, mix.params);
    const uint64_t at_return = test::host_allocations();
    for (Stream& stream : streams) stream.wait_for_end(kForever);
    const uint64_t at_end = test::host_allocations();
    return std::pair(at_end - at_call, at_end - at_return);
  };
  const auto [short_total, short_steps] = count(1);
  const auto [long_total, long_steps] = count(150);
  EXPECT_GT(short_total, 0);
  EXPECT_EQ(long_total, short_total);
  EXPECT_EQ(short_steps, 0);
  EXPECT_EQ(long_steps, 0);
}

INSTANTIATE_TEST_SUITE_P(Engine, OnDevice, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return std::string(test.param); });

}  // namespace
}  // namespace warpfuse
