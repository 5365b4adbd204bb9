#include "model/fp16_range.h"

#include <gtest/gtest.h>

#include "support/random_model.h"

namespace warpfuse::test {
namespace {

constexpr DeltaShape kDelta{1, 2, 8, 16};

bool fits(const ModelSpec& spec) {
  ThreadPool pool(1);
  return operands_fit_fp16(spec, pool);
}

TEST(Fp16Range, OrdinaryModelsFit) {
  const Sizes sizes = Recipe().sizes;
  Recipe shared = gemma4_like(sizes, 9, {2, 1, 8}, {2, 1, 16});
  shared.sizes.layers = 3;
  shared.shared_layers = 1;
  for (const Recipe& recipe : {gpt2_like(sizes), llama_like(sizes), qwen3_like(sizes),
                               qwen35_like(sizes, kDelta, 2), shared}) {
    EXPECT_TRUE(fits(random_model(recipe)));
  }
}

TEST(Fp16Range, OneElementThatCanOverflowAnOperandIsFound) {
  const Recipe recipe{.qkv_biases = true};
  for (int place = 0; place < 6; ++place) {
    const ModelSpec spec = random_model(recipe);
    const LayerSpec& layer = spec.layers.back();
    const TensorView tensors[] = {layer.query.weight.floats(), layer.key.bias,
                                  layer.value.weight.floats(), layer.up.weight.floats(),
                                  layer.mlp_norm.gain,         spec.final_norm.gain};
    set_element(tensors[place], 0, 3, -7e4F);
    EXPECT_FALSE(fits(spec)) << place;
  }
}

TEST(Fp16Range, EveryExpertCountsUnlessItsHiddenUnitsAreClamped) {
  const Sizes sizes = Recipe().sizes;
  EXPECT_TRUE(fits(random_model(mixtral_like(sizes, {4, 2, 8}))));
  for (int place = 0; place < 5; ++place) {
    ModelSpec spec = random_model(gemma4_moe_like(sizes, 9, {4, 2, 8}));
    LayerSpec& layer = spec.layers.back();
    Mixture& mixture = *layer.mixture;
    const TensorView tensors[] = {mixture.experts[0].gate.weight.floats(),
                                  mixture.experts[3].up.weight.floats(), mixture.norm.gain,
                                  mixture.router_norm.gain, layer.up.weight.floats()};
    set_element(tensors[place], 0, 3, -7e4F);
    EXPECT_FALSE(fits(spec)) << place;
    mixture.swiglu_limit = 7;
    EXPECT_EQ(fits(spec), place < 2) << place;
  }
}

TEST(Fp16Range, EveryOperandOfARecurrenceCounts) {
  for (int place = 0; place < 6; ++place) {
    const ModelSpec spec = random_model(qwen35_like(Recipe().sizes, kDelta, 2));
    const auto& [rule, channels, z, b, a] = *spec.layers.front().linear_attention;
    const TensorView tensors[] = {channels.weight.floats(), z.weight.floats(), b.weight.floats(),
                                  a.weight.floats(),        rule.convolution,  rule.norm.gain};
    set_element(tensors[place], 0, 3, place < 4 ? -7e4F : 4e3F);
    EXPECT_FALSE(fits(spec)) << place;
  }
}

TEST(Fp16Range, ANormBoundsAQueryOrAValueButNotAnOutputGate) {
  const ModelSpec spec =
      random_model({.head_norms = true, .output_gates = true, .value_norms = true});
  const LayerSpec& layer = spec.layers.front();
  const auto enlarge = [&](const Projection& part, int head) {
    set_element(part.weight.floats(), head * layer.heads.head_size, 3, 7e4F);
  };
  enlarge(layer.query, layer.heads.query(1));
  enlarge(layer.value, 0);
  EXPECT_TRUE(fits(spec));
  enlarge(layer.query, layer.heads.gate(1));
  EXPECT_FALSE(fits(spec));
}

TEST(Fp16Range, TheQueryFactorCounts) {
  ModelSpec spec = random_model({.query_period = 8});
  EXPECT_TRUE(fits(spec));
  spec.ropes.front().query_beta = 1e3F;
  EXPECT_FALSE(fits(spec));
}

TEST(Fp16Range, NothingBoundsTheResidualThatGatesALayersInput) {
  EXPECT_FALSE(fits(random_model({.post_norms = true, .input_size = 8})));
}

TEST(Fp16Range, AGateAndItsUpProjectionMultiply) {
  const ModelSpec spec = random_model({});
  set_element(spec.layers[0].gate.weight.floats(), 5, 0, 100);
  set_element(spec.layers[0].up.weight.floats(), 6, 0, 100);
  EXPECT_TRUE(fits(spec));
  set_element(spec.layers[0].up.weight.floats(), 5, 0, 100);
  EXPECT_FALSE(fits(spec));
}

}  // namespace
}  // namespace warpfuse::test
