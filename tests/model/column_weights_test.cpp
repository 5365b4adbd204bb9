// The column scales and the importance that are estimated from the weights.
#include "model/column_weights.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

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
