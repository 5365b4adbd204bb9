// The generation loop behind the public Engine, on a fake asynchronous device.
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <latch>
#include <random>
#include <thread>

#include "expectations.h"
#include "fake_device.h"

namespace warpfuse {
namespace {

using namespace std::chrono_literals;

TEST(Loop, RunsAheadOnlyOnAnAsynchronousDevice) {
  for (const bool asynchronous : {false, true}) {
    FakeModel model{.asynchronous = asynchronous};
    const Completion completion = model.engine().complete(kPrompt, {.max_tokens = 20});
    EXPECT_EQ(completion.token_ids, FakeModel::continuation(kPrompt, 20));
    EXPECT_EQ(completion.finish_reason, FinishReason::kLength);
    EXPECT_EQ(completion.prompt_tokens, 3);
    EXPECT_GT(completion.time_to_first_token, 0);
    EXPECT_GE(completion.total_time, completion.time_to_first_token);
    EXPECT_EQ(model.most_in_flight, asynchronous ? kMaxStepsInFlight : 1);
    EXPECT_EQ(model.submitted_steps, 20);
  }
}

TEST(Loop, TheNextStepIsSubmittedBeforeEachWait) {
  FakeModel model{.allowed_steps = 0};
  Engine engine = model.engine();
  Stream stream = engine.stream(kPrompt, {.max_tokens = 20});
  for (int step = 0; step < 10; ++step) {
    model.allow_steps(step);
    model.wait_until_held();
    EXPECT_EQ(model.submitted_steps, step + kMaxStepsInFlight);
  }
  model.allow_steps(FakeModel::kUnlimited);
}

TEST(Loop, AListSharesBatchesUpToMaxBatch) {
  FakeModel model;
  Engine engine = model.engine({.max_batch = 4});
  std::vector<Prompt> prompts;
  std::vector<SamplingParams> params;
  for (int index = 0; index < 10; ++index) {
    prompts.emplace_back(some_tokens(1 + 60 * index, index));
    params.push_back({.max_tokens = 30 - index});
  }
  std::vector<Stream> streams = engine.stream_all(prompts, params);
  for (int index = 0; index < 10; ++index) {
    EXPECT_EQ(streams[index].completion().token_ids,
              FakeModel::continuation(std::get<TokenIds>(prompts[index]), 30 - index));
  }
  engine.close();
  EXPECT_EQ(model.most_segments, 4);
}

TEST(Loop, ABadPromptInAListIsNamedAndNoneStarts) {
  FakeModel model;
  Engine engine = model.engine();
  const std::vector<Prompt> prompts = {kPrompt, TokenIds{1, 300}, kPrompt};
  expect_error([&] { engine.stream_all(prompts, std::vector<SamplingParams>(1)); },
               {"prompts[1]", "300"});
  expect_error([&] { engine.stream_all(prompts, std::vector<SamplingParams>(2)); },
               {"2 entries for 3 prompts"});
  EXPECT_TRUE(engine.stream_all({}, {}).empty());
  engine.close();
  EXPECT_EQ(model.submitted_steps, 0);
}

TEST(Loop, ThreadsWithStopsAndCancelsShareAPoolThatIsTooSmall) {
  FakeModel model{.generation = {.eos_tokens = {1, 2, 3, 4, 5, 6, 7, 8}}};
  Engine engine = model.engine({.max_batch = 3, .kv_cache_tokens = 4 * kPageTokens});
  const auto client = [&](int seed) {
    std::mt19937 random(seed);
    for (int round = 0; round < 40; ++round) {
      const TokenIds prompt = some_tokens(1 + static_cast<int>(random() % 300), round);
      TokenIds expected = FakeModel::continuation(prompt, 40);
      const auto eos = std::ranges::find_first_of(expected, model.generation.eos_tokens);
      if (eos != expected.end()) expected.erase(eos + 1, expected.end());

      Stream stream = engine.stream(prompt, {.max_tokens = 40});
      if (random() % 3 == 0) {
        for (auto events = random() % 5; events > 0; --events) stream.next();
        stream.cancel();
      }
      const Completion completion = stream.completion();
      if (completion.finish_reason == FinishReason::kCancelled) {
        expected.resize(completion.token_ids.size());
      }
      EXPECT_EQ(completion.token_ids, expected);
    }
  };
  std::vector<std::thread> clients;
  for (int seed = 0; seed < 6; ++seed) clients.emplace_back(client, seed);
  for (std::thread& thread : clients) thread.join();

  const SamplingParams whole_pool{.max_tokens = 4 * kPageTokens - 3, .ignore_eos = true};
  EXPECT_EQ(engine.complete(kPrompt, whole_pool).token_ids.size(), *whole_pool.max_tokens);
}

TEST(Loop, CancelEndsAtOnceAndDiscardsTheStepsInFlight) {
  FakeModel model{.allowed_steps = 3};
  Engine engine = model.engine({.max_batch = 1});
  Stream stream = engine.stream(kPrompt);
  Stream queued = engine.stream(kPrompt, {.max_tokens = 4});
  model.wait_until_held();
  EXPECT_TRUE(stream.wait_for_event(0ms));
  EXPECT_FALSE(stream.wait_for_end(1ms));
  EXPECT_FALSE(queued.wait_for_event(1ms));

  stream.cancel();
  EXPECT_TRUE(stream.wait_for_end(0ms));
  model.allow_steps(FakeModel::kUnlimited);
  EXPECT_EQ(queued.completion().token_ids, FakeModel::continuation(kPrompt, 4));
  EXPECT_EQ(stream.completion().token_ids, FakeModel::continuation(kPrompt, 3));
  EXPECT_EQ(stream.completion().finish_reason, FinishReason::kCancelled);
}

TEST(Loop, DroppingOrReplacingAStreamCancelsIt) {
  FakeModel model{.allowed_steps = 0};
  Engine engine = model.engine({.max_batch = 1});
  Stream stream = engine.stream(kPrompt);
  model.wait_until_held();
  engine.stream(kPrompt);
  stream = engine.stream(kPrompt, {.max_tokens = 1});
  model.allow_steps(FakeModel::kUnlimited);
  stream.completion();
  engine.close();
  EXPECT_EQ(model.submitted_steps, kMaxStepsInFlight + 1);
}

TEST(Loop, CloseFailsUnfinishedRequestsWaitsForTheDeviceAndFreesIt) {
  FakeModel model{.allowed_steps = 2};
  model.next_token = [](auto sequence) {
    std::this_thread::sleep_for(5ms);
    return FakeModel::hash_of(sequence);
  };
  Engine engine = model.engine({.max_batch = 1});
  Stream running = engine.stream(kPrompt, {.max_tokens = 4000});
  Stream queued = engine.stream(kPrompt);
  std::thread scorer([&] { expect_error<Error>([&] { engine.score(kPrompt); }, {"closed"}); });
  model.wait_until_held();
  model.allow_steps(FakeModel::kUnlimited);
  engine.close();
  scorer.join();

  EXPECT_FALSE(model.loaded);
  EXPECT_EQ(model.collected_steps, model.submitted_steps);
  expect_error<Error>([&] { running.completion(); }, {"closed"});
  EXPECT_GE(running.next_all().value_or(Event()).token_ids.size(), 2);
  expect_error<Error>([&] { running.next(); }, {"closed"});
  expect_error<Error>([&] { queued.next(); }, {"closed"});
  expect_error<Error>([&] { engine.generate(kPrompt); }, {"closed"});
  EXPECT_EQ(engine.info().vocab_size, FakeModel::kVocabSize);
  engine.close();
}

TEST(Loop, NonFiniteLogitsFailOnlyTheirRequest) {
  FakeModel model;
  model.next_token = [](auto sequence) {
    const bool overflows = sequence[0] == 99 && sequence.size() >= 3;
    return overflows ? FakeModel::kOverflow : FakeModel::hash_of(sequence);
  };
  Engine engine = model.engine();
  const std::vector<Prompt> prompts = {TokenIds{99}, kPrompt};
  std::vector<Stream> streams = engine.stream_all(prompts, std::vector<SamplingParams>(1));
  EXPECT_EQ(streams[1].completion().token_ids, FakeModel::continuation(kPrompt, 256));
  EXPECT_TRUE(streams[0].next());
  EXPECT_TRUE(streams[0].next());
  expect_error<ModelError>([&] { streams[0].next(); }, {"dtype=\"bf16\""});
  expect_error<ModelError>([&] { streams[0].completion(); }, {"dtype=\"bf16\""});
  expect_error<ModelError>([&] { engine.logits(TokenIds{99, 1, 1}); }, {"dtype=\"bf16\""});
  EXPECT_EQ(engine.score(kPrompt).size(), 2);
}

TEST(Loop, ADeviceFailureFailsEveryRequestAndLaterCalls) {
  FakeModel model;
  model.next_token = [](auto sequence) {
    if (sequence.size() > 5) throw DeviceError("it fell off the bus");
    return 0;
  };
  Engine engine = model.engine({.max_batch = 2});
  const std::vector<Prompt> prompts(3, kPrompt);
  for (Stream& stream : engine.stream_all(prompts, std::vector<SamplingParams>(1))) {
    expect_error<DeviceError>([&] { stream.completion(); }, {"fell off the bus", "new one"});
  }
  expect_error<DeviceError>([&] { engine.generate(kPrompt); }, {"fell off the bus"});
  engine.close();
  EXPECT_FALSE(model.loaded);
}

TEST(Loop, LogitsAndScoresComeFromTheRightRowsAcrossChunks) {
  FakeModel model;
  Engine engine = model.engine();
  Stream neighbour = engine.stream(kPrompt);
  const TokenIds prompt = some_tokens(600);
  const std::vector<float> logits = engine.logits(prompt);
  const std::vector<float> scores = engine.score(prompt);
  ASSERT_EQ(logits.size(), 600 * FakeModel::kVocabSize);
  ASSERT_EQ(scores.size(), 599);
  for (size_t row = 0; row < 600; ++row) {
    const int32_t next = FakeModel::hash_of(std::span(prompt).first(row + 1));
    ASSERT_EQ(logits[row * FakeModel::kVocabSize + 7], next + 7);
    if (row < 599) {
      ASSERT_EQ(scores[row], fake_score(next, prompt[row + 1]));
    }
  }
  EXPECT_TRUE(engine.score(TokenIds{1}).empty());
}

TEST(Loop, APollThatThrowsAbandonsAnEvaluationInFlight) {
  FakeModel model{.allowed_steps = 0};
  Engine engine = model.engine();
  const auto interrupt = [&] {
    model.wait_until_held();
    throw std::logic_error("interrupted");
  };
  expect_error<std::logic_error>([&] { engine.logits(some_tokens(2000), {.poll = interrupt}); },
                                 {"interrupted"});
  model.allow_steps(FakeModel::kUnlimited);
  EXPECT_EQ(engine.complete(kPrompt, {.max_tokens = 1}).token_ids.size(), 1);
  engine.close();
  EXPECT_EQ(model.submitted_steps, kMaxStepsInFlight + 1);
}

TEST(Loop, AForkedChildGetsAnErrorAndCanDestroyEverything) {
  FakeModel model{.allowed_steps = 1};
  std::optional engine = model.engine();
  std::optional stream = engine->stream(kPrompt, {.max_tokens = 5});
  // A thread that is still starting may hold a sanitizer's lock, which the child would inherit.
  std::latch started(1);
  std::thread waiter([&] { started.count_down(), stream->completion(); });
  started.wait();
  model.wait_until_held();

  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    expect_error<Error>([&] { engine->generate(kPrompt); }, {"spawn"});
    expect_error<Error>([&] { engine->score(kPrompt); }, {"spawn"});
    expect_error<Error>([&] { stream->next(); }, {"spawn"});
    expect_error<Error>([&] { stream->completion(); }, {"spawn"});
    stream.reset();
    engine.reset();
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  model.allow_steps(FakeModel::kUnlimited);
  waiter.join();
  EXPECT_EQ(stream->completion().token_ids, FakeModel::continuation(kPrompt, 5));
}

}  // namespace
}  // namespace warpfuse
