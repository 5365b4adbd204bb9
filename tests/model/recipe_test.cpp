// Which matrices are kept, quantised or dequantised.
#include "model/recipe.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <string>

#include "core/error.h"
#include "support/driver.h"
#include "support/random_codes.h"
#include "support/random_model.h"

namespace warpfuse::test {
namespace {

using enum QuantType;

constexpr Sizes kSize{.vocab_size = 11,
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
constexpr Coding kFp8Blocks{.format = {kFp8, 128}, .declared_inputs = {kFp8}};
constexpr WeightRecipe kAsDeclared{.prefill_type = std::nullopt};

constexpr Coding w8a8(float fixed_scale) {
  return {.format = {kInt8, kLargestGroup, true}, .declared_inputs = {kInt8, fixed_scale}};
}

ModelSpec stored(const std::vector<Coding>& codings, Coding head = {}) {
  return random_model({.sizes = kSize, .codings = codings, .head_coding = head});
}

// A star marks an input order.
std::string text_of(const Encoding& encoding) {
  const auto [type, group_size, per_channel] = encoding.format;
  if (type == kNone) return "float";
  return concat(name_of(type), '/', per_channel ? "row" : concat(group_size),
                encoding.input_order.empty() ? "" : "*");
}

// Of the layer's Linears.
template <class Describe>
std::string describe_linears(const Plan& plan, Describe describe) {
  std::string text;
  for_each_linear(plan.layers(), [&](const Linear& stage) {
    text += concat(text.empty() ? "" : " ", describe(stage));
  });
  return text;
}

std::string layers_of(const Plan& plan) {
  return describe_linears(plan, [](const Linear& stage) { return text_of(stage.encoding); });
}

std::string copies_of(const Plan& plan) {
  return describe_linears(plan, [](const Linear& stage) {
    return stage.prefill_copy ? text_of(*stage.prefill_copy) : "-";
  });
}

// A plus marks kept outliers, and a fixed scale follows an at sign.
std::string inputs_of(const Plan& plan) {
  return describe_linears(plan, [](const Linear& stage) -> std::string {
    const auto [type, fixed_scale, keeps_outliers] = stage.prefill_quantizer;
    if (type == kNone) return "exact";
    return concat(name_of(type), keeps_outliers ? "+" : "",
                  fixed_scale > 0 ? concat('@', fixed_scale) : "");
  });
}

QuantType head_type(const Plan& plan) { return plan.head().encoding.format.type; }
QuantType embedding_type(const Plan& plan) { return plan.embed().encoding.format.type; }

TEST(Recipe, QuantisesTheLayersAsAskedAndTheHeadAndEmbeddingToInt8) {
  const ModelSpec spec = stored({});
  const Plan plan = plan_for(spec, {kFp8, 128});
  EXPECT_EQ(layers_of(plan), "fp8/128 fp8/128 fp8/128 fp8/128");
  EXPECT_EQ(head_type(plan), kInt8);
  EXPECT_EQ(embedding_type(plan), kInt8);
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
  EXPECT_EQ(embedding_type(plan), kNone);
  EXPECT_EQ(layer_format(plan), kPlain.format);
}

TEST(Recipe, TheStoredCodesKeepTheLayersAndQuantiseOnlyAFloatHead) {
  const Plan plan = plan_for(stored({kOrdered}), {kInt4});
  EXPECT_EQ(layers_of(plan), "int4/32* int4/32* int4/32* int4/32*");
  EXPECT_EQ(head_type(plan), kInt8);
  EXPECT_EQ(head_type(plan_for(stored({kOrdered}, kPlain), {kInt4})), kInt4);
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

TEST(Recipe, NoTypeDequantisesEverything) {
  const Plan plan = plan_for(stored({kOrdered}, kWide), {kNone});
  EXPECT_EQ(layers_of(plan), "float float float float");
  EXPECT_EQ(head_type(plan), kNone);
  EXPECT_EQ(embedding_type(plan), kNone);
}

TEST(Recipe, PartsThatDisagreeAreSplitAndKeepTheirFormats) {
  const std::pair<Coding, std::string> others[] = {
      {{}, "float"}, {kPlain, "int4/32"}, {kWide, "int8/256"}, {{kOrdered.format, 2}, "int4/32*"}};
  for (const auto& [other, name] : others) {
    const ModelSpec spec = stored({kOrdered, kOrdered, other, kPlain, other, kOrdered, kPlain});
    // The query and key, the value, the output, then up ahead of the gate, and down.
    EXPECT_EQ(layers_of(plan_for(spec, {})),
              concat("int4/32* ", name, " int4/32 int4/32* ", name, " int4/32"));
  }
}

TEST(Recipe, PartsThatAreQuantisedAlikeStayTogether) {
  const ModelSpec spec = stored({kOrdered, kPlain, {}, kPlain, {}, kOrdered, kPlain});
  EXPECT_EQ(layers_of(plan_for(spec, {kFp8, 64})), "fp8/64 fp8/64 fp8/64 fp8/64");
}

TEST(Recipe, TheHeadNeverHasAnInputOrder) {
  const ModelSpec spec = stored({kOrdered}, kOrdered);
  for (const WeightRecipe weights : {WeightRecipe{}, {kInt4}, {kInt8}}) {
    const Plan plan = plan_for(spec, weights);
    EXPECT_TRUE(plan.head().encoding.input_order.empty());
    EXPECT_FALSE(plan.head().encoding.keeps(spec.head.weight));
  }
}

TEST(Recipe, PartsPerChannelShareTheFormatOfOthersInTheLargestGroups) {
  const Coding groups{{kInt8, kLargestGroup}};
  const ModelSpec spec = stored({w8a8(0), groups, w8a8(0), w8a8(0), groups, w8a8(0), groups});
  const Plan plan = plan_for(spec, kAsDeclared);
  EXPECT_EQ(layers_of(plan), "int8/512 int8/row int8/512 int8/512");
  EXPECT_EQ(inputs_of(plan), "exact int8 exact exact");
}

TEST(Recipe, PromptsShareWeightsThatHaveTheirCodesAndSpareTheHead) {
  const ModelSpec spec = stored({});
  const Plan plan = plan_for(spec, {kInt8, {}, kInt8});
  EXPECT_EQ(layers_of(plan), "int8/row int8/row int8/row int8/row");
  EXPECT_EQ(inputs_of(plan), "int8+ int8 int8+ int8");
  EXPECT_EQ(copies_of(plan), "- - - -");
  EXPECT_EQ(prefill_type(plan), kInt8);
  EXPECT_EQ(plan.head().encoding.format, (WeightFormat{kInt8, 64}));
  EXPECT_EQ(plan.head().prefill_quantizer, RowQuantizer{});
}

TEST(Recipe, SharedWeightsKeepOnlyStoredCodesThatTakeQuantisedInputs) {
  const Coding narrow{{kFp8, 64}, 1};
  const ModelSpec spec = stored({kFp8Blocks, kFp8Blocks, kFp8Blocks, {}, narrow, narrow, kPlain});
  for (const WeightRecipe weights : {WeightRecipe{{}, {}, kFp8}, {kFp8, {}, kFp8}}) {
    const Plan plan = plan_for(spec, weights);
    EXPECT_EQ(layers_of(plan), "fp8/128 fp8/row fp8/row fp8/row");
    EXPECT_EQ(inputs_of(plan), "fp8 fp8 fp8 fp8");
    EXPECT_EQ(copies_of(plan), "- - - -");
  }
}

TEST(Recipe, OtherWeightsGetACopyWithTheirOrderAndColumnScales) {
  const ModelSpec ordered = stored({kOrdered, kOrdered, kOrdered, {}, kPlain, kPlain, kFp8Blocks});
  const Plan kept = plan_for(ordered, {{}, {}, kFp8});
  EXPECT_EQ(layers_of(kept), "int4/32* float int4/32 fp8/128");
  EXPECT_EQ(copies_of(kept), "fp8/row* fp8/row fp8/row -");
  EXPECT_EQ(copies_of(plan_for(ordered, {kNone, {}, kInt8})),
            "int8/row int8/row int8/row int8/row");

  const ModelSpec floats = stored({});
  const Plan plan = plan_for(floats, {kInt4, {}, kFp8});
  const auto& reader = std::get<Linear>(plan.stages[1]);
  EXPECT_FALSE(reader.encoding.column_scales.empty());
  EXPECT_EQ(reader.prefill_copy->column_scales, reader.encoding.column_scales);
  EXPECT_FALSE(plan.head().prefill_copy);
}

TEST(Recipe, DeclaredInputsCountOnlyWhereStoredCodesAreKeptAndTakeThem) {
  const Coding narrow{.format = {kFp8, 64}, .declared_inputs = {kFp8}};
  const Coding silent{kFp8Blocks.format};
  const ModelSpec spec =
      stored({kFp8Blocks, kFp8Blocks, kFp8Blocks, narrow, kFp8Blocks, silent, w8a8(2)}, kFp8Blocks);
  const Plan plan = plan_for(spec, kAsDeclared);
  EXPECT_EQ(inputs_of(plan), "fp8 exact exact int8@2");
  EXPECT_EQ(layers_of(plan), layers_of(plan_for(spec, {})));
  EXPECT_EQ(copies_of(plan), "- - - -");
  EXPECT_EQ(plan.head().prefill_quantizer, RowQuantizer{});
  EXPECT_EQ(prefill_type(plan_for(spec, {})), kNone);
  for (const QuantType other : {kNone, kInt4}) {
    EXPECT_EQ(prefill_type(plan_for(spec, {other, {}, std::nullopt})), kNone);
  }
}

TEST(Recipe, PartsTakeTheLargestOfTheirFixedScalesIfAllHaveOne) {
  const ModelSpec spec = stored({w8a8(1), w8a8(3), w8a8(2), w8a8(4), w8a8(0), w8a8(5), w8a8(0)});
  EXPECT_EQ(inputs_of(plan_for(spec, kAsDeclared)), "int8@3 int8@4 int8+ int8");
  EXPECT_EQ(inputs_of(plan_for(spec, {kInt8, {}, kInt8})), "int8@3 int8@4 int8+ int8");
  EXPECT_EQ(inputs_of(plan_for(spec, {kInt4, {}, kInt8})), "int8+ int8 int8+ int8");
  EXPECT_EQ(inputs_of(plan_for(spec, {{}, {}, kFp8})), "fp8 fp8 fp8 fp8");
}

// The codings are of the channels, z, b, a, the output and the MLP.
ModelSpec recurrent(const std::vector<Coding>& codings) {
  return random_model({.sizes = kSize, .codings = codings, .delta = {1, 2, 8, 16}});
}

// As "Linear+first column" for the channels, z, b and a.
std::string inputs_of_recurrence(const Plan& plan) {
  const auto& step = std::get<Recurrence>(plan.stages[plan.drop_rows_from() - 1]);
  std::string text;
  for (const Columns& input : {step.channels, step.z, step.b, step.a}) {
    int index = 0;
    while (access_of(plan.layers()[index]).output != input.value) ++index;
    text += concat(text.empty() ? "" : " ", index, '+', input.first);
  }
  return text;
}

TEST(Recipe, PartsThatAreNotQuantizableStayAsTheyAreStored) {
  const ModelSpec floats = recurrent({});
  EXPECT_EQ(inputs_of_recurrence(plan_for(floats, {})), "0+0 0+48 0+80 0+82");
  const Plan plan = plan_for(floats, {kInt4});
  EXPECT_EQ(layers_of(plan), "int4/64 float int4/64 int4/64 int4/64");
  EXPECT_EQ(inputs_of_recurrence(plan), "0+0 0+48 1+0 1+2");

  const ModelSpec mixed = recurrent({kOrdered, kWide, kWide, {}, kPlain, kPlain, kPlain, kPlain});
  EXPECT_EQ(inputs_of_recurrence(plan_for(mixed, {})), "0+0 1+0 1+32 2+0");
  EXPECT_EQ(layers_of(plan_for(mixed, {kNone})), "float float float float");
}

TEST(Recipe, PartsThatAreNotQuantizableKeepOnlyTheirOwnInputsExact) {
  for (const WeightRecipe weights :
       {WeightRecipe{kNone, {}, kFp8}, {{}, {}, kFp8}, {kFp8, {}, kFp8}})
    EXPECT_EQ(inputs_of(plan_for(recurrent({}), weights)), "fp8 exact fp8 fp8 fp8");
  EXPECT_EQ(inputs_of(plan_for(recurrent({kFp8Blocks}), kAsDeclared)), "fp8 exact fp8 fp8 fp8");
  EXPECT_EQ(inputs_of(plan_for(recurrent({kPlain}), kAsDeclared)), "exact exact exact exact");
}

TEST(Recipe, TheTablesOfLayerInputsBecomeInt8WithoutTheScalesOfATiedHead) {
  const ModelSpec spec = random_model({.sizes = kSize, .tied = true, .input_size = 8});
  const Plan plan = plan_for(spec, {kInt4});
  const Encoding& table = std::get<Embed>(plan.stages[1]).encoding;
  EXPECT_EQ(text_of(table), "int8/64");
  EXPECT_TRUE(table.column_scales.empty());
  EXPECT_FALSE(plan.embed().encoding.column_scales.empty());
}

TEST(Recipe, AStoredEmbeddingIsKeptAndSharedWithATiedHead) {
  const ModelSpec spec =
      random_model({.sizes = kSize, .tied = true, .embedding_coding = {{kQ6K, 256}}});
  for (const WeightRecipe weights : {WeightRecipe{}, {kInt4}, {kNone}}) {
    const Plan plan = plan_for(spec, weights);
    EXPECT_TRUE(plan.head().tied);
    EXPECT_EQ(text_of(plan.embed().encoding), weights.type == kNone ? "float" : "q6_k/256");
    EXPECT_EQ(text_of(plan.head().encoding), text_of(plan.embed().encoding));
  }
  const Coding same{{kQ6K, 256}};
  EXPECT_FALSE(
      make_plan(random_model({.sizes = kSize, .head_coding = same, .embedding_coding = same}))
          .head()
          .tied);
}

// The Linears are Q, K and V, the output, the router, the shared expert's first, the experts'
// first, the shared expert's second and the experts' second.
ModelSpec with_experts(const std::vector<Coding>& experts, const std::vector<Coding>& others = {}) {
  return random_model({.sizes = kSize,
                       .codings = others,
                       .mixture = {.experts = 8,
                                   .chosen = 2,
                                   .width = 64,
                                   .shared = true,
                                   .shared_gate = true,
                                   .codings = experts}});
}

TEST(Recipe, ExpertsAreQuantisedInGroupsAndTheirInputsAndTheRouterStayExact) {
  const ModelSpec spec = with_experts({});
  EXPECT_EQ(layers_of(plan_for(spec, {kInt4})),
            "int4/64 int4/64 float int4/64 int4/64 int4/64 int4/64");
  const Plan plan = plan_for(spec, {kInt8, {}, kInt8});
  EXPECT_EQ(layers_of(plan), "int8/row int8/row float int8/row int8/64 int8/row int8/64");
  EXPECT_EQ(inputs_of(plan), "int8+ int8 exact int8+ exact int8 exact");
  EXPECT_EQ(copies_of(plan_for(spec, {kInt4, {}, kFp8})), "fp8/row fp8/row - fp8/row - fp8/row -");
  EXPECT_EQ(inputs_of(plan_for(with_experts({w8a8(1)}, {w8a8(1)}), kAsDeclared)),
            "int8@1 int8@1 exact int8@1 exact int8@1 exact");
}

TEST(Recipe, ARouterThatIsStoredQuantisedIsDequantisedAndStaysWhole) {
  ModelSpec spec = with_experts({});
  spec.layers[0].mixture->router.weight = random_codes({8, kSize.hidden_size, kPlain.format}, 1);
  EXPECT_EQ(layers_of(plan_for(spec, {})), "float float float float float float float");
}

TEST(Recipe, StoredExpertsAreQuantisedAgainOnlyIntoFewerBits) {
  const ModelSpec narrow = with_experts({kPlain});
  for (const WeightRecipe weights : {WeightRecipe{}, {kInt4}})
    EXPECT_EQ(layers_of(plan_for(narrow, weights)),
              "float float float float int4/32 float int4/32");
  EXPECT_EQ(layers_of(plan_for(narrow, {kInt8})),
            "int8/64 int8/64 float int8/64 int4/32 int8/64 int4/32");
  EXPECT_EQ(layers_of(plan_for(narrow, {kNone})), "float float float float float float float");
  const ModelSpec wide = with_experts({kWide});
  EXPECT_EQ(layer_format(plan_for(wide, {kFp8})), kWide.format);
  EXPECT_EQ(layer_format(plan_for(wide, {kInt8, {}, kInt8})), kWide.format);
  EXPECT_EQ(layer_format(plan_for(wide, {kInt4})), (WeightFormat{kInt4, 64}));
}

TEST(Recipe, Mxfp4ExpertsStayWhileAPrecisionQuantisesTheRest) {
  const ModelSpec spec = with_experts({{{kMxfp4, 32}}});
  const Plan published = plan_for(spec, {});
  EXPECT_EQ(layers_of(published), "float float float float mxfp4/32 float mxfp4/32");
  EXPECT_EQ(head_type(published), kNone);
  const Plan plan = plan_for(spec, {kInt4});
  EXPECT_EQ(layers_of(plan), "int4/64 int4/64 float int4/64 mxfp4/32 int4/64 mxfp4/32");
  EXPECT_EQ(head_type(plan), kInt8);
}

TEST(Recipe, ExpertsInFloatingPointTakeTheTypeOfTheOtherMatricesOnlyIfItIsAskedFor) {
  const ModelSpec spec = with_experts({}, {kPlain});
  EXPECT_EQ(layers_of(plan_for(spec, {})), "int4/32 int4/32 float int4/32 float int4/32 float");
  EXPECT_EQ(layers_of(plan_for(spec, {kInt4})),
            "int4/32 int4/32 float int4/32 int4/64 int4/32 int4/64");
}

TEST(Recipe, ExpertsThatCannotShareAnEncodingAreRefusedWithAPrecisionThatLoadsThem) {
  const std::pair<std::vector<Coding>, std::string> cases[] = {
      {{kOrdered}, "their groups are scattered over the inputs (act-order)"},
      {{kPlain, kPlain, kPlain, {}}, "some are int4 in groups of 32 and some floating point"},
      {{kPlain, kWide, kPlain}, "some are int4 in groups of 32 and some int8 in groups of 256"}};
  for (const auto& [experts, reason] : cases) {
    const ModelSpec spec = with_experts(experts);
    for (const WeightRecipe weights : {WeightRecipe{}, {kInt4}}) {
      EXPECT_THAT(
          [&] { plan_for(spec, weights); },
          testing::ThrowsMessage<ModelError>(testing::HasSubstr(
              "layer 0 cannot run as they are stored, since " + reason + "; precision \"int8\"")));
    }
    EXPECT_EQ(layer_format(plan_for(spec, {kInt8})), (WeightFormat{kInt8, 64}));
    EXPECT_FALSE(layer_format(plan_for(spec, {kNone})).quantized());
  }
  const Coding groups{{kInt8, kLargestGroup}};
  EXPECT_EQ(layers_of(plan_for(with_experts({w8a8(0), groups, w8a8(0)}), {})),
            "float float float float int8/512 float int8/row");
}

TEST(Recipe, EveryExpertCountsAmongTheWeights) {
  // In units of 96 weights, the experts have 8 × 192, the router 9 and the rest 672.
  const Plan plan = plan_for(with_experts({kPlain}, {{{kInt8, 32}}}), {});
  EXPECT_EQ(layer_format(plan), kPlain.format);
  EXPECT_DOUBLE_EQ(bits_per_layer_weight(plan, 16), (1536 * 5 + 9 * 16 + 672 * 9) / 2217.0);
}

TEST(Recipe, BitsPerWeightCountScalesOfShortGroupsToo) {
  EXPECT_EQ(bits_per_weight({}, 96, 16), 16);
  EXPECT_EQ(bits_per_weight({kInt4, 128}, 4096, 16), 4.25);
  EXPECT_DOUBLE_EQ(bits_per_weight({kFp8, 64}, 96, 16), 8 + 2 * 32 / 96.0);
  // Only the output projection, with 96 × 64 of the 96 × 672 weights, is in floating point.
  const ModelSpec spec = stored({kPlain, kPlain, kPlain, {}, kPlain, kPlain, kPlain});
  EXPECT_DOUBLE_EQ(bits_per_layer_weight(plan_for(spec, {}), 32), (64 * 32 + 608 * 5) / 672.0);
}

class NarrowDevice final : public Device {
 public:
  bool holds(WeightFormat format) const override { return format.type == kInt8; }

  std::string name() const override { return "narrow"; }
  std::string description() const override { return name(); }
  size_t free_bytes() const override { return 0; }
  bool asynchronous() const override { return false; }
  double measure_bandwidth() const override { return 0; }
  MemoryUse memory_for(const Plan&, const BackendConfig&) const override { return {}; }
  std::unique_ptr<Backend> load(const Plan&, const BackendConfig&) const override { return {}; }
};

TEST(Recipe, DequantisesWhatTheDeviceDoesNotHold) {
  const NarrowDevice device;
  const Coding q4_k{{kQ4K, 256}};
  const Coding mxfp4{{kMxfp4, 32}};
  const ModelSpec spec = random_model({.sizes = kSize,
                                       .codings = {q4_k, q4_k, mxfp4, kWide, q4_k, q4_k, q4_k},
                                       .head_coding = q4_k,
                                       .embedding_coding = q4_k});
  const Plan plan = plan_for(spec, {.device = &device});
  EXPECT_EQ(layers_of(plan), "float int8/256 float float");
  EXPECT_EQ(name_of_weights(plan, DType::kF16), "int8");
  EXPECT_EQ(text_of(plan.embed().encoding), "float");
  EXPECT_EQ(text_of(plan.head().encoding), "float");
  EXPECT_EQ(text_of(plan_for(spec, {.type = kInt8, .device = &device}).head().encoding), "int8/64");
  EXPECT_EQ(layers_of(plan_for(with_experts({mxfp4}, {mxfp4}), {.device = &device})),
            "float float float float float float float");
}

TEST(Recipe, CountsScalesOfEveryKindAmongAWeightsBits) {
  EXPECT_EQ(bits_per_weight({kMxfp4, 32}, 512, 16), 4.25);
  EXPECT_EQ(bits_per_weight({kQ4K, 256}, 512, 16), 4.625);
  EXPECT_EQ(bits_per_weight({kQ6K, 256}, 512, 16), 6.625);
}

}  // namespace
}  // namespace warpfuse::test
