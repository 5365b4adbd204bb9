#include "model/fp16_range.h"

#include <gtest/gtest.h>

#include "support/random_model.h"

namespace warpfuse::test {
namespace {

bool fits(const ModelSpec& spec) {
  ThreadPool pool(1);
  return operands_fit_fp16(spec, pool);
}

TEST(Fp16Range, OrdinaryModelsFit) {
  const Sizes sizes = Recipe().sizes;
  for (const Recipe& recipe : {gpt2_like(sizes), llama_like(sizes), qwen3_like(sizes)}) {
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
