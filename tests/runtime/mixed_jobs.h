// Requests of every kind, and models with every kind of state, for comparing ways to run them.
#pragma once

#include <algorithm>
#include <random>
#include <vector>

#include "on_device.h"

namespace warpfuse {

struct Job {
  TokenIds prompt;
  SamplingParams params;
};

// Prompts share three prefixes, up to either side of a page's edge. Biases leave a few tokens
// likely, so that the outputs repeat themselves and drafts both hit and miss.
inline std::vector<Job> mixed_jobs(int count, int most_tokens) {
  constexpr int kPrefixes[] = {0, 0, 127, 128, 129, 256, 300};
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  std::vector<Job> jobs;
  for (int index = 0; index < count; ++index) {
    TokenIds prompt = tokens(kPrefixes[index % 7], index % 3);
    for (int own = prompt.empty() ? 1 + below(9) : below(3) * below(20); own > 0; --own)
      prompt.push_back(below(3));
    SamplingParams params{
        .max_tokens = 1 + below(most_tokens), .seed = index, .logprobs = below(4)};
    if (index % 2 == 1) params.temperature = 0.7F;
    if (index % 4 == 1) params.top_k = 20, params.top_p = 0.9F;
    if (index % 5 < 4) params.logit_bias = {{0, 9}, {1, 9}};
    if (index % 9 == 4) params.repetition_penalty = 1.2F, params.frequency_penalty = 0.1F;
    if (index % 8 == 2) params.min_tokens = *params.max_tokens / 2, params.stop_token_ids = {1};
    jobs.push_back({prompt, params});
  }
  return jobs;
}

inline std::vector<Completion> alone(Engine&& engine, const std::vector<Job>& jobs) {
  std::vector<Completion> all;
  for (const Job& job : jobs) all.push_back(engine.complete(job.prompt, job.params));
  return all;
}

inline std::vector<Completion> batched(Engine& engine, const std::vector<Job>& jobs) {
  std::vector<Prompt> prompts;
  std::vector<SamplingParams> params;
  for (const Job& job : jobs) prompts.emplace_back(job.prompt), params.push_back(job.params);
  std::vector<Completion> all;
  for (Stream& stream : engine.stream_all(prompts, params)) all.push_back(stream.completion());
  return all;
}

inline bool same(const Completion& actual, const Completion& expected) {
  return actual.finish_reason == expected.finish_reason && actual.token_ids == expected.token_ids &&
         actual.logprobs == expected.logprobs && actual.top_logprobs == expected.top_logprobs;
}

// A cancelled request has a start of its output.
inline bool same_until_cancelled(const Completion& actual, const Completion& expected) {
  if (actual.finish_reason != FinishReason::kCancelled) return same(actual, expected);
  const auto starts = [](const auto& part, const auto& whole) {
    return std::ranges::mismatch(part, whole).in1 == part.end();
  };
  return starts(actual.token_ids, expected.token_ids) &&
         starts(actual.logprobs, expected.logprobs) &&
         starts(actual.top_logprobs, expected.top_logprobs);
}

inline ModelSpec recurrent_model() {
  return test::random_model(test::qwen35_like({kVocabSize, 32, 32, 1, 1, 32, 3, 1024},
                                              {1, 2, 16, 16}, /*attention_period=*/2));
}

// Its last two layers read the caches of the first two.
inline ModelSpec gemma_model() {
  test::Recipe recipe = test::gemma4_like({kVocabSize, 32, 32, 1, 1, 32, 4, 1024}, /*window=*/40,
                                          {2, 1, 16}, {1, 1, 32});
  recipe.shared_layers = 2;
  recipe.input_size = 16;
  return test::random_model(recipe);
}

}  // namespace warpfuse
