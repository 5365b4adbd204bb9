// The column scales and the importance that are estimated from the weights.
#include "model/column_weights.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <string_view>

#include "model/recipe.h"
#include "support/driver.h"
#include "support/random_model.h"

namespace warpfuse::test {
namespace {

using enum QuantType;

constexpr Sizes kWeighed{.vocab_size = 101,
                         .hidden_size = 96,
                         .mlp_size = 160,
                         .heads = 2,
                         .kv_heads = 1,
                         .head_size = 32,
                         .layers = 1,
                         .max_positions = 16};

enum Place : uint8_t { kQkv = 1, kOutput = 3, kUp, kDown };

const Linear& linear(const Plan& plan, Place place) { return std::get<Linear>(plan.stages[place]); }

std::vector<int> important_columns(const Linear& stage) {
  std::vector<int> columns;
  for (int column = 0; column < stage.inputs(); ++column) {
    if (stage.encoding.importance.at(column) > 4) columns.push_back(column);
  }
  return columns;
}

void scale_row(const Projection& projection, int row, float factor) {
  const TensorView& weight = projection.weight.floats();
  for (int column = 0; column < weight.columns; ++column) {
    set_element(weight, row, column, factor * weight.at(row, column));
  }
}

const Linear& last_named(const Plan& plan, std::string_view name) {
  const Linear* last = nullptr;
  for_each_linear(plan.layers(), [&](const Linear& stage) {
    if (stage.name == name) last = &stage;
  });
  return *last;
}

TEST(ColumnWeights, SizesPassThroughAsManyExpertsAsARowChoosesAndNoOthersAreRead) {
  Recipe recipe{.sizes = kWeighed,
                .mixture = {.experts = 6, .chosen = 2, .width = 32, .shared = true}};
  recipe.sizes.layers = 2;
  ModelSpec spec = random_model(recipe);
  std::vector<Expert>& experts = spec.layers[0].mixture->experts;
  scale_row(experts[1].down, 9, 256);
  scale_row(spec.layers[0].down, 20, 64);
  for (Expert& expert : std::span(experts).subspan(2)) {
    for (Projection* part : {&expert.gate, &expert.up, &expert.down}) {
      part->weight = Matrix(ComputedRows{part->weight.rows(), part->weight.columns(), DType::kF32,
                                         [](int, int, float*) { ADD_FAILURE() << "read"; }});
    }
  }
  const Plan plan = plan_for(spec, {kInt4});
  EXPECT_THAT(important_columns(last_named(plan, "experts_up")), testing::ElementsAre(9, 20));
  EXPECT_TRUE(last_named(plan, "experts_down").encoding.importance.empty());
  EXPECT_TRUE(last_named(plan, "router").encoding.column_scales.empty());
}

TEST(ColumnWeights, ImportanceFollowsWhatMakesAnInputLarge) {
  const ModelSpec spec = random_model({.sizes = kWeighed});
  const LayerSpec& layer = spec.layers[0];
  set_element(layer.attention_norm.gain, 0, 5, -12);
  scale_row(layer.value, 7, 16);
  scale_row(layer.output, 9, 16);
  scale_row(layer.gate, 11, 16);
  const Plan plan = plan_for(spec, {kInt4});
  EXPECT_THAT(important_columns(linear(plan, kQkv)), testing::ElementsAre(5));
  EXPECT_THAT(important_columns(linear(plan, kOutput)), testing::ElementsAre(7, 32 + 7));
  EXPECT_THAT(important_columns(linear(plan, kUp)), testing::ElementsAre(9));
  EXPECT_THAT(important_columns(linear(plan, kDown)), testing::ElementsAre(11));
}

// Of the layers' Linears with this name, in turn.
std::vector<std::vector<int>> important_columns(const Plan& plan, std::string_view name) {
  std::vector<std::vector<int>> all;
  for_each_linear(plan.layers(), [&](const Linear& stage) {
    if (stage.name == name && !stage.encoding.importance.empty())
      all.push_back(important_columns(stage));
  });
  return all;
}

using ColumnLists = std::vector<std::vector<int>>;

TEST(ColumnWeights, ImportancePassesThroughARecurrenceButNotAnOutputGate) {
  Recipe recipe = qwen35_like(kWeighed, {1, 2, 16, 64}, 2);
  recipe.sizes.layers = 2;
  const ModelSpec spec = random_model(recipe);
  const auto& [rule, channels, z, b, a] = *spec.layers[0].linear_attention;
  for (int index = 0; index < rule.shape.channels() * kConvolutionTaps; ++index)
    set_element(rule.convolution, index / kConvolutionTaps, index % kConvolutionTaps, 0.5F);
  scale_row(channels, 3, 16);  // of a query
  scale_row(channels, rule.shape.first_value() + 7, 16);
  set_element(rule.convolution, rule.shape.first_value() + 64 + 2, 1, 16);
  scale_row(z, 64 + 9, 16);
  set_element(rule.norm.gain, 0, 20, 16);
  scale_row(spec.layers[1].query, 32 + 5, 16);  // of a gate
  scale_row(spec.layers[1].value, 6, 16);
  EXPECT_EQ(important_columns(plan_for(spec, {kInt4}), "out"),
            (ColumnLists{{7, 20, 64 + 2, 64 + 9, 64 + 20}, {6, 32 + 6}}));
}

TEST(ColumnWeights, ImportanceFollowsSharedCachesPostNormsAndLayerInputs) {
  Recipe recipe = gemma4_like(kWeighed, 9, {1, 1, 64}, {1, 1, 64});
  recipe.sizes.layers = 3;
  recipe.shared_layers = 1;
  recipe.input_size = 64;
  const ModelSpec spec = random_model(recipe);
  scale_row(spec.layers[0].value, 7, 16);
  set_element(spec.layers[1].value_norm.gain, 0, 8, 16);
  scale_row(spec.layers[2].query, 3, 16);
  set_element(spec.layers[1].mlp_post_norm.gain, 0, 9, 32);
  set_element(spec.layers[0].input->norm.gain, 0, 4, 16);
  scale_row(spec.layers[2].input->gate, 5, 32);
  // A post-norm takes the size of a whole branch away again.
  for (int row = 0; row < kWeighed.hidden_size; ++row) scale_row(spec.layers[2].output, row, 64);

  const Plan plan = plan_for(spec, {kInt4});
  EXPECT_EQ(important_columns(plan, "out"), (ColumnLists{{7}, {8}, {7}}));
  EXPECT_EQ(important_columns(plan, "up"), (ColumnLists{{}, {}, {9}}));
  EXPECT_EQ(important_columns(plan, "input"), (ColumnLists{{}, {}, {}}));
  EXPECT_EQ(important_columns(plan, "input_gate"), (ColumnLists{{}, {9}, {9}}));
  EXPECT_EQ(important_columns(plan, "input_out"), (ColumnLists{{4}, {}, {5}}));
}

TEST(ColumnWeights, ScalesOfALayerAreUndoneByItsNorm) {
  const ModelSpec spec = random_model(gpt2_like(kWeighed));
  const Plan plan = plan_for(spec, {kInt4});
  const Norm& before = spec.layers[0].mlp_norm;
  const Norm& after = linear(plan, kUp).prologue;
  const std::vector<float>& scales = linear(plan, kUp).encoding.column_scales;
  ASSERT_EQ(std::ssize(scales), kWeighed.hidden_size);
  EXPECT_GT(std::ranges::max(scales), std::ranges::min(scales));
  for (int column = 0; column < kWeighed.hidden_size; ++column) {
    EXPECT_FLOAT_EQ(after.gain.at(0, column) * scales[column], before.gain.at(0, column));
    EXPECT_FLOAT_EQ(after.bias.at(0, column) * scales[column], before.bias.at(0, column));
  }
  EXPECT_THAT(linear(plan, kDown).encoding.column_scales, testing::IsEmpty());
}

TEST(ColumnWeights, DoNotDependOnTheThreads) {
  const ModelSpec spec = random_model({.sizes = kWeighed});
  const Plan alone = plan_for(spec, {kInt4});
  Plan shared = make_plan(spec);
  apply_recipe({kInt4}, shared);
  ThreadPool pool(7);
  weigh_columns(shared, pool);
  for (const Place place : {kQkv, kOutput, kUp, kDown}) {
    EXPECT_EQ(linear(shared, place).encoding.importance, linear(alone, place).encoding.importance);
  }
}

TEST(ColumnWeights, LeaveStoredCodesAlone) {
  const ModelSpec spec = random_model({.sizes = kWeighed, .codings = {{{kInt4, 64}}}});
  const Plan plan = plan_for(spec, {kInt4});
  EXPECT_TRUE(linear(plan, kUp).encoding.keeps(spec.layers[0].up.weight));
}

TEST(ColumnWeights, ScalesOfATiedHeadLeaveEveryProductAsItWas) {
  Recipe recipe = gpt2_like(kWeighed);
  recipe.outlier_gains = true;
  const ModelSpec spec = random_model(recipe);
  const Plan plan = plan_for(spec, {kInt4});
  const std::vector<float>& scales = plan.head().encoding.column_scales;
  EXPECT_TRUE(plan.head().tied);
  EXPECT_EQ(plan.embed().encoding.format, plan.head().encoding.format);
  EXPECT_EQ(plan.embed().encoding.column_scales, scales);
  ASSERT_EQ(std::ssize(scales), kWeighed.hidden_size);
  EXPECT_GT(scales[0], scales[1]);
  const Norm& norm = plan.head().prologue;
  for (int column = 0; column < kWeighed.hidden_size; ++column) {
    EXPECT_FLOAT_EQ(norm.gain.at(0, column) * scales[column], spec.final_norm.gain.at(0, column));
    EXPECT_FLOAT_EQ(norm.bias.at(0, column) * scales[column], spec.final_norm.bias.at(0, column));
  }
}

TEST(ColumnWeights, ScalesStayUsableWhateverTheGains) {
  for (const int spoilt : {1, kWeighed.hidden_size}) {
    for (const float gain : {0.0F, -3.0F, 1e30F, INFINITY, NAN}) {
      const ModelSpec spec = random_model({.sizes = kWeighed});
      for (int column = 0; column < spoilt; ++column)
        set_element(spec.final_norm.gain, 0, column, gain);
      const Plan plan = plan_for(spec, {kInt8});
      for (const float scale : plan.head().encoding.column_scales) {
        ASSERT_TRUE(scale > 0 && std::isfinite(scale)) << spoilt << " gains of " << gain;
      }
    }
  }
}

}  // namespace
}  // namespace warpfuse::test
