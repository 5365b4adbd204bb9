#include "model/cache_scales.h"

#include <gmock/gmock.h>

#include <utility>

#include "support/random_model.h"

namespace warpfuse::test {
namespace {

using testing::ElementsAre;
using testing::Pair;

// The key's and the value's, for each Attention.
std::vector<std::pair<float, float>> scales_of(const ModelSpec& spec) {
  Plan plan = make_plan(spec);
  ThreadPool pool(1);
  scale_fp8_cache(spec, plan, pool);
  std::vector<std::pair<float, float>> scales;
  for (size_t index = 1; index < plan.stages.size(); ++index) {
    const auto* attention = std::get_if<Attention>(&plan.stages[index]);
    if (attention == nullptr) continue;
    const CacheScales written = std::get<Linear>(plan.stages[index - 1]).cache_write.scales;
    EXPECT_THAT(scales.emplace_back(attention->cache_scales.key, attention->cache_scales.value),
                Pair(written.key, written.value));
  }
  return scales;
}

TEST(CacheScales, BelongToCachesAndNotToLayers) {
  Recipe recipe = qwen35_like(Recipe().sizes, {1, 1, 8, 8}, 2);
  recipe.sizes.layers = 4;
  ModelSpec recurrent = random_model(recipe);
  recurrent.layers[1].key_scale = 2;
  recurrent.layers[3].value_scale = 3;
  EXPECT_THAT(scales_of(recurrent), ElementsAre(Pair(2, 1), Pair(1, 3)));

  ModelSpec shared = random_model({.sizes = recipe.sizes, .windows = {9, 0}, .shared_layers = 2});
  shared.layers[0].key_scale = 2;
  shared.layers[1].value_scale = 3;
  EXPECT_THAT(scales_of(shared), ElementsAre(Pair(2, 1), Pair(1, 3), Pair(2, 1), Pair(1, 3)));
}

TEST(CacheScales, ANormedValueIsBoundedByItsGain) {
  const ModelSpec spec = random_model({.head_norms = true, .value_norms = true});
  set_element(spec.layers[0].value.weight.floats(), 0, 0, 1e4F);
  set_element(spec.layers[1].value_norm.gain, 0, 0, 256);  // × √32 is 3.2 times 448
  EXPECT_THAT(scales_of(spec), ElementsAre(Pair(1, 1), Pair(1, 4)));
}

TEST(CacheScales, OnlyKeysThatRotateTogetherAddUp) {
  const auto key_scale = [](int first, int second) {
    const ModelSpec spec =
        random_model({.qkv_biases = true, .rotaries = {{.span = 12, .pairs = 4}}});
    for (const int element : {first, second}) set_element(spec.layers[0].key.bias, 0, element, 800);
    return scales_of(spec).front().first;
  };
  EXPECT_EQ(key_scale(3, 9), 4);
  EXPECT_EQ(key_scale(4, 10), 2) << "a pair without a frequency";
  EXPECT_EQ(key_scale(14, 30), 2) << "past the span";
}

}  // namespace
}  // namespace warpfuse::test
