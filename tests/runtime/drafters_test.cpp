// Each trained drafter on each real back end. The Python tests hold their logits to outside ones.
#include <map>

#include "checkpoint/drafters/drafters.h"
#include "fake_device.h"
#include "mixed_jobs.h"
#include "runtime/stream.h"
#include "support/allocation_counter.h"

namespace warpfuse {
namespace {

using testing::FloatNear;
using testing::Pointwise;

ModelSpec drafter_model(int width, int vocab_size, int layers, std::vector<int> windows = {}) {
  test::Recipe recipe = test::qwen3_like({vocab_size, width, 64, 2, 1, 32, layers, 1024});
  recipe.windows = std::move(windows);
  recipe.seed = 7;
  return test::random_model(recipe);
}

// Of [rows, columns], kept alive by `owner`.
Matrix random_matrix(int rows, int columns, ModelSpec& owner) {
  const ModelSpec holder = test::random_model({.sizes = {rows, columns, 16, 1, 1, 16, 1, 16}});
  owner.storage = std::make_shared<std::array<std::shared_ptr<const void>, 2>>(
      std::array{owner.storage, holder.storage});
  return holder.head.weight;
}

// Its vocabulary is smaller, and its window is shorter than it may fall behind.
DrafterSpec smaller_model(const ModelSpec& model) {
  return as_draft_model(drafter_model(32, kVocabSize - 20, 2, {0, 9}), "smaller", model);
}

DrafterSpec mtp_head(const ModelSpec& model) {
  const int width = model.dimensions.hidden_size;
  ModelSpec own = drafter_model(width, kVocabSize, 1);
  own.token_embedding = model.token_embedding;
  own.head = model.head;
  const MtpHead head{own.layers[0].attention_norm, own.layers[0].mlp_norm,
                     random_matrix(width, 2 * width, own)};
  return {head, own};
}

DrafterSpec dflash(const ModelSpec& model) {
  const int width = model.dimensions.hidden_size;
  ModelSpec own = drafter_model(width, kVocabSize, 2, {0, 20});
  own.token_embedding = model.token_embedding;
  own.head = model.head;
  const DFlashHead head{.depths = {0, 1, static_cast<int>(model.layers.size())},
                        .fc = random_matrix(width, 3 * width, own),
                        .context_norm = own.final_norm,
                        .block_size = 6,
                        .mask_token = 11,
                        .causal = {false, true}};
  return {head, own};
}

// Its own head has every second token, but for the first two.
DrafterSpec dspark(const ModelSpec& model) {
  constexpr int kTokens = kVocabSize / 2;
  DrafterSpec drafter = dflash(model);
  drafter.model.head = {random_matrix(kTokens, model.dimensions.hidden_size, drafter.model)};
  drafter.logit_of.assign(kVocabSize, -1);
  for (int row = 0; row < kTokens; ++row) drafter.logit_of[row < 2 ? row : 2 * row] = row;
  auto& head = std::get<DFlashHead>(drafter.kind);
  head.drafts_from_anchor = true;
  head.causal = {false, false};
  head.markov_embedding = random_matrix(kVocabSize, 16, drafter.model);
  head.markov_head = random_matrix(kTokens, 16, drafter.model);
  return drafter;
}

struct Pairing {
  const char* drafter_name;
  DrafterSpec (*drafter)(const ModelSpec&);
  ModelSpec (*model)();
  const char* precision;
  const char* cache = "auto";
};

// The noise decides most draws, so drafts are partly right and rounding seldom changes a token.
const SamplingParams kNoisy{.max_tokens = 24, .temperature = 3, .seed = 5};

class Drafters : public OnDevice {
 protected:
  static Engine load_pair(const Pairing& pair, EngineOptions options,
                          const char* device = GetParam(), std::optional<bool> runs_ahead = {}) {
    const ModelSpec model = pair.model();
    if (options.precision == "auto") options.precision = pair.precision;
    options.kv_cache_dtype = pair.cache;
    return load(options, model,
                options.speculate == 0 ? std::nullopt : std::optional(pair.drafter(model)), device,
                runs_ahead);
  }

  static void expect_no_change(const Pairing& pair) {
    const std::vector<Job> jobs = mixed_jobs(14, 24);
    const std::vector<Completion> expected = alone(load_pair(pair, {.speculate = 0}), jobs);
    const auto check = [&](const char* how, const std::vector<Completion>& all) {
      int drafted = 0, speculated = 0;
      for (size_t index = 0; index < all.size(); ++index) {
        EXPECT_TRUE(same(all[index], expected[index])) << how << ", request " << index;
        drafted += all[index].drafted_tokens, speculated += all[index].speculated_tokens;
      }
      EXPECT_TRUE(0 < speculated && speculated < drafted) << how;
    };
    Engine engine = load_pair(pair, {.speculate = 5}, GetParam(), /*runs_ahead=*/true);
    EXPECT_EQ(engine.info().drafter, pair.drafter_name);
    Stream cancelled = engine.stream(tokens(9, 1), {.max_tokens = 900, .temperature = 3});
    for (int token = 0; token < 20; ++token) cancelled.next();
    cancelled.cancel();
    check("batched", batched(engine, jobs));
    check("alone", alone(std::move(engine), jobs));
    Engine cramped =
        load_pair(pair, {.max_batch = 5, .kv_cache_tokens = 4 * kPageTokens, .speculate = 2},
                  GetParam(), /*runs_ahead=*/true);
    check("in a small pool", batched(cramped, jobs));
    EXPECT_TRUE(std::ranges::equal(alone(load_pair(pair, {}), jobs), expected, same))
        << "by default";
  }

  // Those of each draft's first token, by the position of its anchor.
  static std::map<int, std::vector<float>> first_logits(Engine& engine, const TokenIds& prompt,
                                                        const SamplingParams& params) {
    std::map<int, std::vector<float>> rows;
    for (auto& [anchor, index, logits] : engine.draft_logits(prompt, params)) {
      if (index == 0) rows[anchor] = std::move(logits);
    }
    return rows;
  }

  // After hits, misses and cached pages, its cache is what a fresh engine computes from the tokens.
  static void expect_no_trace_of_wrong_guesses(const Pairing& pair) {
    const TokenIds prompt = tokens(2 * kPageTokens - 6, 1);
    Engine engine = load_pair(pair, {.precision = "fp32", .speculate = 3});
    const Completion output = engine.complete(prompt, kNoisy);
    EXPECT_TRUE(0 < output.speculated_tokens && output.speculated_tokens < output.drafted_tokens);
    const auto drafts = first_logits(engine, prompt, kNoisy);

    Engine fresh = load_pair(pair, {.precision = "fp32", .prefix_cache = false, .speculate = 3});
    const auto late = drafts.lower_bound(static_cast<int>(prompt.size()) + 12);
    ASSERT_NE(late, drafts.end());
    const auto& [anchor, logits] = *late;
    TokenIds longer = prompt;
    longer.insert(longer.end(), output.token_ids.begin(), output.token_ids.end());
    longer.resize(anchor);
    EXPECT_THAT(first_logits(fresh, longer, kNoisy).at(anchor), Pointwise(FloatNear(1e-4), logits));
  }

  // Any row that a Rollback misplaced would change which guesses are right.
  static void expect_the_same_hits_without_waiting(const Pairing& pair, const char* precision) {
    const auto hits = [&](bool runs_ahead) {
      Engine engine =
          load_pair(pair, {.precision = precision, .speculate = 3}, GetParam(), runs_ahead);
      std::vector<int> counts;
      const auto count = [&](const Completion& output) {
        counts.insert(counts.end(), {output.drafted_tokens, output.speculated_tokens});
      };
      // Each crosses a page and a split
      std::vector<Prompt> prompts;
      SamplingParams params{.max_tokens = 60, .temperature = 1.5, .seed = 1};
      for (int seed = 0; seed < 4; ++seed)
        prompts.emplace_back(tokens(2 * kPageTokens - 20 - seed, seed));
      for (Stream& stream : engine.stream_all(prompts, {&params, 1}, Reading::kAtTheEnd))
        count(stream.completion());
      for (params.min_tokens = 0; params.min_tokens <= 25; params.min_tokens += 5)
        count(engine.complete(tokens(2 * kPageTokens - 20, 9 + params.min_tokens), params));
      EXPECT_GT(std::ranges::max(counts), 0);
      return counts;
    };
    EXPECT_EQ(hits(true), hits(false));
  }

  static void expect_the_cpus_logits(const Pairing& pair) {
    const TokenIds prompt = tokens(2 * kPageTokens - 6, 1);
    const auto all_logits = [&](const char* device) {
      return load_pair(pair, {.dtype = "fp16", .speculate = 4}, device)
          .draft_logits(prompt, kNoisy);
    };
    const std::vector<DraftLogits> expected = all_logits("cpu"), actual = all_logits(GetParam());
    ASSERT_FALSE(expected.empty());
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t row = 0; row < expected.size(); ++row) {
      EXPECT_THAT(actual[row].logits, Pointwise(FloatNear(0.05), expected[row].logits)) << row;
    }
  }
};

const Pairing kPairings[] = {
    {"model", smaller_model, gemma_model, "bf16"},
    {"mtp", mtp_head, recurrent_model, "int4"},
    {"dflash", dflash, gemma_model, "int8", "fp8"},
    {"dspark", dspark, small_model, "int4"},
};

TEST_P(Drafters, ASmallerModelChangesNoBit) { expect_no_change(kPairings[0]); }
TEST_P(Drafters, AnMtpHeadChangesNoBit) { expect_no_change(kPairings[1]); }
TEST_P(Drafters, DFlashChangesNoBit) { expect_no_change(kPairings[2]); }
TEST_P(Drafters, DSparkChangesNoBit) { expect_no_change(kPairings[3]); }

// In which a GPU's recurrent states lag behind, as drafts start and stop and requests come and go.
TEST_P(Drafters, AWideBatchChangesNoBit) {
  const Pairing& pair = kPairings[1];
  const std::vector<Job> jobs = mixed_jobs(30, 16);
  const std::vector<Completion> expected = alone(load_pair(pair, {.speculate = 0}), jobs);
  for (const std::optional<int> speculate : {std::optional(0), {1}, {}}) {
    Engine engine =
        load_pair(pair, {.max_batch = 20, .speculate = speculate}, GetParam(), /*runs_ahead=*/true);
    EXPECT_TRUE(std::ranges::equal(batched(engine, jobs), expected, same));
  }
}

TEST_P(Drafters, WrongGuessesLeaveNoTraceInTheirCaches) {
  for (Pairing pair : kPairings) {
    SCOPED_TRACE(pair.drafter_name);
    pair.cache = "auto";
    expect_no_trace_of_wrong_guesses(pair);
  }
}

TEST_P(Drafters, ARoundNeedsNoResultOfTheOneBefore) {
  for (const Pairing& pair : kPairings) {
    SCOPED_TRACE(pair.drafter_name);
    expect_the_same_hits_without_waiting(pair, pair.precision);
  }
  expect_the_same_hits_without_waiting(kPairings[1], "fp32");
}

TEST_P(Drafters, AGpuGivesTheLogitsOfTheCpu) {
  if (!gpu_index(GetParam())) GTEST_SKIP() << "is the reference";
  for (Pairing pair : kPairings) {
    SCOPED_TRACE(pair.drafter_name);
    pair.cache = "auto";
    pair.precision = "fp16";
    expect_the_cpus_logits(pair);
  }
}

// Two multiprocessors take a GEMM's tiles in turn, so an epilogue that overwrote its operand shows.
TEST_P(Drafters, AGpuGivesTheSameLogitsOnAnyGrid) {
  if (!gpu_index(GetParam())) GTEST_SKIP() << "has no grid";
  const ModelSpec model = drafter_model(1024, kVocabSize, 2);
  test::skip_unless_it_runs(*open_cuda_device(0), make_plan(model), {.dtype = DType::kBF16});
  for (const DrafterSpec& drafter : {mtp_head(model), dflash(model)}) {
    const auto logits_on = [&](int multiprocessors) {
      Engine engine(deploy({.spec = model, .drafter = drafter}, word_tokenizer(),
                           open_cuda_device(0, {.multiprocessors = multiprocessors}),
                           {.precision = "bf16", .speculate = 4}));
      return first_logits(engine, tokens(2 * kPageTokens - 6, 1), kNoisy);
    };
    const auto usual = logits_on(0);
    EXPECT_FALSE(usual.empty());
    EXPECT_TRUE(logits_on(2) == usual);
  }
}

// So a draft has the model's noise, and its penalties count the guesses before it.
TEST_P(Drafters, AModelThatDraftsForItselfIsAlwaysRight) {
  const ModelSpec model = small_model();
  Engine engine = load({.speculate = 5}, model, as_draft_model(model, "itself", model), GetParam(),
                       /*runs_ahead=*/true);
  const Completion output = engine.complete(tokens(9, 1), {.max_tokens = 31,
                                                           .temperature = 1,
                                                           .top_p = 0.9F,
                                                           .repetition_penalty = 1.3F,
                                                           .frequency_penalty = 1,
                                                           .logit_bias = {{0, 9}, {1, 9}, {2, 9}},
                                                           .seed = 1});
  EXPECT_EQ(output.drafted_tokens, 25);
  EXPECT_EQ(output.speculated_tokens, 25);
}

TEST_P(Drafters, AllocateNothingInAStep) {
  for (const Pairing& pair : kPairings) {
    Engine engine = load_pair(pair, {.kv_cache_tokens = 4 * kPageTokens, .speculate = 4});
    engine.complete(TokenIds{1}, {.max_tokens = 1});  // by which the loop's thread is up
    Stream stream = engine.stream(tokens(9, 1), kNoisy);
    const uint64_t before = test::host_allocations();
    stream.wait_for_end(kForever);
    EXPECT_EQ(test::host_allocations(), before) << pair.drafter_name;
  }
}

TEST(Drafter, ThatTheGpuCannotRunTakesTheModelToTheCpu) {
  FakeModel gpu{.device_name = "cuda:0", .runs_drafters = false};
  const ModelSpec model = small_model();
  const auto device_with = [&](std::optional<DrafterSpec> drafter) {
    return deploy({.spec = model, .drafter = std::move(drafter)}, nullptr, gpu.device(),
                  {.warn = [](const std::string& /*text*/) {}})
        .info.device;
  };
  EXPECT_EQ(device_with(std::nullopt), "cuda:0");
  EXPECT_EQ(device_with(dflash(model)), "cpu");
}

TEST(MtpHead, IsLeftOutWhereItWouldCostTheModelItsContext) {
  const auto drafter_with = [](size_t free_bytes) {
    FakeModel device{.free_bytes = free_bytes};
    const ModelSpec model = small_model();
    std::string warnings;
    const Deployment deployment =
        deploy({.spec = model, .read_mtp_head = [&] { return mtp_head(model); }}, nullptr,
               device.device(), {.max_batch = 1, .warn = [&](auto& text) { warnings += text; }});
    EXPECT_EQ(deployment.info.max_context, model.dimensions.max_positions);
    EXPECT_EQ(warnings.find("MTP head") == std::string::npos, deployment.info.drafter == "mtp");
    return deployment.info.drafter;
  };
  const size_t enough = FakeModel::kWeightBytes + 20 * FakeModel::kPageBytes;
  EXPECT_EQ(drafter_with(enough + FakeModel::kDrafterBytes), "mtp");
  EXPECT_EQ(drafter_with(enough + FakeModel::kDrafterBytes - 10 * FakeModel::kPageBytes), "lookup");
  EXPECT_EQ(drafter_with(enough), "lookup");
}

INSTANTIATE_TEST_SUITE_P(Engine, Drafters, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return std::string(test.param); });

}  // namespace
}  // namespace warpfuse
