// The plan, and the arithmetic that the back ends share.
#include <gmock/gmock.h>

#include <cmath>
#include <numbers>
#include <string>

#include "core/error.h"
#include "model/plan.h"
#include "model/rope_table.h"
#include "model/sampling.h"
#include "support/random_model.h"

namespace warpfuse {
namespace {

using testing::ElementsAre;

constexpr test::Sizes kTiny{.vocab_size = 11,
                            .hidden_size = 24,
                            .mlp_size = 40,
                            .heads = 4,
                            .kv_heads = 2,
                            .head_size = 8,
                            .layers = 2,
                            .max_positions = 16};

std::string describe(const Linear& linear) {
  const char* norms[] = {"", " rms", " layer", " gain"};
  const char* epilogues[] = {"store", "operand", "add", "activate", "gated", "times", "cache"};
  const bool appends = linear.epilogue == Epilogue::kAppendToCache;
  return concat(linear.name, norms[static_cast<int>(linear.prologue.kind)], " ", linear.inputs(),
                "x", linear.outputs(), " ", epilogues[static_cast<int>(linear.epilogue)],
                appends ? concat(" ", linear.cache_write.cache) : "",
                linear.post_norm.norm ? " normed" : "");
}

std::vector<std::string> describe(const Plan& plan) {
  std::vector<std::string> lines;
  for (const Stage& stage : plan.stages) {
    lines.push_back(std::visit(
        Overloaded{
            [](const Embed& embed) { return concat("embed", embed.positions ? " positions" : ""); },
            [](const Linear& linear) { return describe(linear); },
            [](const Attention& each) {
              return concat("attend ", each.cache, " window ", each.window);
            },
            [](const Recurrence& each) {
              return concat("recurrence from block ", each.first_block);
            },
            [](const Route& each) {
              return concat("route ", each.rule.chosen, " of ", each.rule.experts);
            },
            [](const Normalize&) { return concat("normalize"); },
            [](const Sample&) { return concat("sample"); }},
        stage));
  }
  return lines;
}

TEST(Plan, HasFiveStagesForEachLayer) {
  EXPECT_THAT(describe(make_plan(test::random_model(test::qwen2_like(kTiny, {0, 5})))),
              ElementsAre("embed",  //
                          "qkv rms 24x64 cache 0", "attend 0 window 0", "out 32x24 add",
                          "up rms 24x80 gated", "down 40x24 add",  //
                          "qkv rms 24x64 cache 1", "attend 1 window 5", "out 32x24 add",
                          "up rms 24x80 gated", "down 40x24 add",  //
                          "head rms 24x11 store", "sample"));
}

TEST(Plan, HasOnePartForAnMlpWithoutAGate) {
  const std::vector<std::string> lines =
      describe(make_plan(test::random_model(test::gpt2_like(kTiny))));
  EXPECT_EQ(lines[0], "embed positions");
  EXPECT_EQ(lines[4], "up layer 24x40 activate");
}

TEST(Plan, NumbersStateBlocksAndCachesApartAndDropsNoRowBeforeARecurrence) {
  test::Recipe recipe = test::qwen35_like(kTiny, {1, 3, 8, 16}, 2);
  recipe.sizes.layers = 3;
  const ModelSpec spec = test::random_model(recipe);
  const Plan plan = make_plan(spec);
  EXPECT_THAT(describe(plan),
              testing::IsSupersetOf({"qkvz rms 24x118 operand", "recurrence from block 0",
                                     "qkv rms 24x96 cache 0", "recurrence from block 3"}));
  EXPECT_EQ(plan.state_blocks(), 6);
  EXPECT_EQ(plan.caches().size(), 1);
  EXPECT_EQ(describe(plan)[plan.drop_rows_from() - 1], "recurrence from block 3");
}

TEST(Plan, MakesOnlyQueriesForASharedCacheAndDropsRowsAheadOfThatLayer) {
  const ModelSpec spec =
      test::random_model({.sizes = kTiny, .post_norms = true, .shared_layers = 1, .input_size = 6});
  const Plan plan = make_plan(spec);
  const std::vector<std::string> lines = describe(plan);
  EXPECT_EQ(plan.caches().size(), 1);
  EXPECT_EQ(lines[plan.drop_rows_from() - 1], "qkv rms 24x64 cache 0");
  EXPECT_THAT(lines,
              testing::IsSupersetOf({"qkv rms 24x32 cache 0", "input gain 24x6 add normed",
                                     "input_gate gain 24x6 times", "input_out 6x24 add normed"}));
}

TEST(Plan, IsTiedOnlyIfTheHeadViewsTheEmbedding) {
  EXPECT_TRUE(make_plan(test::random_model(test::qwen3_like(kTiny))).head().tied);
  EXPECT_FALSE(make_plan(test::random_model(test::llama_like(kTiny))).head().tied);
}

TEST(Plan, DropsRowsFromTheLastAttentionOnAndKeepsItsQueriesAndTheResidual) {
  const ModelSpec spec = test::random_model(test::llama_like(kTiny));
  const Plan plan = make_plan(spec);
  ASSERT_EQ(plan.drop_rows_from(), 7);
  EXPECT_THAT(plan.dataflow().live_before(7),
              ElementsAre(std::get<Linear>(plan.stages[6]).input,
                          std::get<Attention>(plan.stages[7]).queries));
}

TEST(RopeTable, RoundsTheAngleToFp32AndScalesByTheMagnitude) {
  constexpr size_t kPosition = 30001;
  std::vector<float> table((kPosition + 1) * 4);
  fill_rope_table({{1, 0.7F}, 2}, table);
  EXPECT_THAT(std::vector(table.begin(), table.begin() + 4), ElementsAre(2, 0, 2, 0));
  const double rounded = 21000.69921875;  // 30001 × 0.7 is 21000.7
  EXPECT_NEAR(table[kPosition * 4 + 2], 2 * std::cos(rounded), 1e-6);
  EXPECT_NEAR(table[kPosition * 4 + 3], 2 * std::sin(rounded), 1e-6);
}

TEST(GumbelNoise, HasTheMomentsOfItsDistributionOverTokensPositionsAndSeeds) {
  constexpr int kCount = 200000;
  const auto expect_gumbel = [](const auto& noise_of) {
    double mean = 0;
    double variance = 0;
    double covariance = 0;  // of neighbours
    for (int index = 0; index < kCount; ++index) {
      const double centred = noise_of(index) - std::numbers::egamma;
      mean += centred / kCount;
      variance += centred * centred / kCount;
      covariance += centred * (noise_of(index + 1) - std::numbers::egamma) / kCount;
    }
    // Each margin is five standard errors.
    EXPECT_NEAR(mean, 0, 0.015);
    EXPECT_NEAR(variance, std::numbers::pi * std::numbers::pi / 6, 0.04);
    EXPECT_NEAR(covariance, 0, 0.02);
  };
  expect_gumbel([](int token) { return gumbel_noise(draw_key(0, 0), token); });
  expect_gumbel([](int position) { return gumbel_noise(draw_key(0, position), 0); });
  expect_gumbel([](int seed) { return gumbel_noise(draw_key(seed, 0), 0); });
}

}  // namespace
}  // namespace warpfuse
