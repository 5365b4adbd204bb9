// Which matrices are kept, quantised or widened.
#include "model/recipe.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "core/error.h"
#include "support/driver.h"
#include "support/random_model.h"

namespace warpfuse::test {
namespace {

using enum Codes;

constexpr Dimensions kSize{.vocab_size = 11,
                           .hidden_size = 96,
                           .mlp_size = 160,
                           .heads = 2,
                           .kv_heads = 1,
                           .head_size = 32,
                           .layers = 1,
                           .max_positions = 16};
constexpr Coding kPlain{{kInt4, 32}};
constexpr Coding kOrdered{{kInt4, 32}, 1};
constexpr Coding kWide{{kInt8, 256}};

ModelSpec stored(const std::vector<Coding>& codings, Coding head = {}) {
  return random_model({.dimensions = kSize, .codings = codings, .head_coding = head});
}

// The encodings of the layer's four Linears. A star marks an input order.
std::string layers_of(const Plan& plan) {
  std::string text;
  for (const int stage : {1, 3, 4, 5}) {
    const Encoding& encoding = std::get<Linear>(plan.stages[stage]).encoding;
    const auto [codes, group_size, per_channel] = encoding.format;
    text += concat(text.empty() ? "" : " ",
                   codes == kNone ? "float" : concat(name_of(codes), '/', group_size),
                   encoding.input_order.empty() ? "" : "*");
  }
  return text;
}

Codes head_codes(const Plan& plan) { return plan.head().encoding.format.codes; }
Codes embedding_codes(const Plan& plan) { return plan.embed().encoding.format.codes; }

TEST(Recipe, QuantisesTheLayersAsAskedAndTheHeadAndEmbeddingToInt8) {
  const ModelSpec spec = stored({});
  const Plan plan = plan_for(spec, {kFp8, 128});
  EXPECT_EQ(layers_of(plan), "fp8/128 fp8/128 fp8/128 fp8/128");
  EXPECT_EQ(head_codes(plan), kInt8);
  EXPECT_EQ(embedding_codes(plan), kInt8);
  EXPECT_TRUE(plan.embed().encoding.column_scales.empty());
  EXPECT_EQ(layer_format(plan), (WeightFormat{kFp8, 128}));
  EXPECT_FALSE(stored_layer_format(plan).quantized());
}

TEST(Recipe, UnsetKeepsWhatIsStored) {
  const ModelSpec spec = stored({kOrdered, kOrdered, kOrdered, {}, kPlain, kPlain, kWide}, kWide);
  const Plan plan = plan_for(spec, {});
  EXPECT_EQ(layers_of(plan), "int4/32* float int4/32 int8/256");
  EXPECT_TRUE(std::ranges::equal(std::get<Linear>(plan.stages[1]).encoding.input_order,
                                 spec.layers[0].key.weight.input_order()));
  EXPECT_EQ(plan.head().encoding.format, kWide.format);
  EXPECT_EQ(embedding_codes(plan), kNone);
  EXPECT_EQ(layer_format(plan), kPlain.format);
}

TEST(Recipe, TheStoredCodesKeepTheLayersAndQuantiseOnlyAFloatHead) {
  const Plan plan = plan_for(stored({kOrdered}), {kInt4});
  EXPECT_EQ(layers_of(plan), "int4/32* int4/32* int4/32* int4/32*");
  EXPECT_EQ(head_codes(plan), kInt8);
  EXPECT_EQ(head_codes(plan_for(stored({kOrdered}, kPlain), {kInt4})), kInt4);
}

TEST(Recipe, OtherCodesReplaceTheStoredOnesAndTheirOrder) {
  const Plan plan = plan_for(stored({kOrdered}), {kInt8, 64});
  EXPECT_EQ(layers_of(plan), "int8/64 int8/64 int8/64 int8/64");
  EXPECT_EQ(stored_layer_format(plan), kOrdered.format);
}

TEST(Recipe, AMixedCheckpointKeepsTheMatricesThatHaveTheCodes) {
  const Plan plan =
      plan_for(stored({kOrdered, kOrdered, kOrdered, kPlain, kWide, kWide, kWide}), {kInt4});
  EXPECT_EQ(layers_of(plan), "int4/32* int4/32 int4/64 int4/64");
  EXPECT_TRUE(std::get<Linear>(plan.stages[1]).encoding.column_scales.empty());
  EXPECT_FALSE(std::get<Linear>(plan.stages[4]).encoding.column_scales.empty());
}

TEST(Recipe, NoCodesWidenEverything) {
  const Plan plan = plan_for(stored({kOrdered}, kWide), {kNone});
  EXPECT_EQ(layers_of(plan), "float float float float");
  EXPECT_EQ(head_codes(plan), kNone);
  EXPECT_EQ(embedding_codes(plan), kNone);
}

TEST(Recipe, PartsThatDisagreeAreWidened) {
  for (const Coding other : {Coding{}, kPlain, kWide, Coding{kOrdered.format, 2}}) {
    const ModelSpec spec = stored({kOrdered, kOrdered, other, kPlain, other, kOrdered, kPlain});
    EXPECT_EQ(layers_of(plan_for(spec, {})), "float int4/32 float int4/32");
  }
}

TEST(Recipe, TheHeadNeverHasAnInputOrder) {
  const ModelSpec spec = stored({kOrdered}, kOrdered);
  for (const WeightRecipe weights : {WeightRecipe{}, {kInt4}, {kInt8}}) {
    const Plan plan = plan_for(spec, weights);
    EXPECT_TRUE(plan.head().encoding.input_order.empty());
    EXPECT_FALSE(plan.head().encoding.keeps(spec.head.weight));
  }
}

TEST(Recipe, BitsPerWeightCountScalesOfShortGroupsToo) {
  EXPECT_EQ(bits_per_weight({}, 96, 16), 16);
  EXPECT_EQ(bits_per_weight({kInt4, 128}, 4096, 16), 4.25);
  EXPECT_DOUBLE_EQ(bits_per_weight({kFp8, 64}, 96, 16), 8 + 2 * 32 / 96.0);
  // Only the output projection, with 96 × 64 of the 96 × 672 weights, is in floating point.
  const ModelSpec spec = stored({kPlain, kPlain, kPlain, {}, kPlain, kPlain, kPlain});
  EXPECT_DOUBLE_EQ(bits_per_layer_weight(plan_for(spec, {}), 32), (64 * 32 + 608 * 5) / 672.0);
}

}  // namespace
}  // namespace warpfuse::test
