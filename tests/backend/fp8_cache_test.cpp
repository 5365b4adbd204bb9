// A cache in FP8: its size, and answers near those of a reference that rounds the same way.
#include <cmath>

#include "backend/fixture.h"
#include "core/error.h"
#include "cpu/cpu_device.h"
#include "model/cache_scales.h"

namespace warpfuse::test {
namespace {

// Both kinds of row, alone and together, read what both kinds wrote, up to position 315.
Answers answers_of(Driver driver) {
  for (const int slot : {0, 1}) driver.open(slot);
  Answers answers;
  const auto step = [&](const std::vector<Feed>& feeds) { append(answers, driver.step(feeds)); };
  step({generated(driver, 1, 1)});
  step({prompt(driver, 0, 150), prompt(driver, 1, 5)});
  step({prompt(driver, 0, 103)});
  for (int row = 0; row < 5; ++row) step({generated(driver, 0, 1)});  // over position 256
  step({generated(driver, 1, 3), generated(driver, 0, 7)});
  step({prompt(driver, 0, 17), generated(driver, 1, 1)});
  step({generated(driver, 0, 33)});
  step({generated(driver, 0, 1)});
  return answers;
}

Answers of_kind(Answers answers, RowKind kind) {
  std::erase_if(answers, [&](const Answer& answer) { return answer.kind != kind; });
  return answers;
}

// Makes one element of each value of the first KV head larger, and its effect no larger.
void scale_value(const ModelSpec& spec, int element, float factor) {
  const HeadShape size = spec.layers.front().heads;
  const TensorView& value = spec.layers.front().value.weight.floats();
  const TensorView& output = spec.layers.front().output.weight.floats();
  for (int index = 0; index < spec.dimensions.hidden_size; ++index) {
    set_element(value, element, index, value.at(element, index) * factor);
    for (int head = 0; head < size.heads / size.kv_heads; ++head) {
      const int column = head * size.head_size + element;
      set_element(output, index, column, output.at(index, column) / factor);
    }
  }
}

// One layer whose normed inputs are all ±1. Its keys and values are then exact sums, up to RoPE in
// FP32, so all back ends store the same codes. Some values saturate, and some are subnormal.
ModelSpec model_with_exact_cache(int head_size, int window) {
  Recipe recipe{.windows = {window}};
  Sizes& size = recipe.sizes;
  size.heads = 4;
  size.kv_heads = 2;
  size.head_size = head_size;
  size.layers = 1;
  ModelSpec spec = random_model(recipe);

  Norm& norm = spec.layers.front().attention_norm;
  norm.epsilon = 0;
  for (int column = 0; column < size.hidden_size; ++column) {
    set_element(norm.gain, 0, column, 1);
    for (int token = 0; token < size.vocab_size; ++token) {
      const float sign = std::copysign(1.0F, spec.token_embedding.floats().at(token, column));
      set_element(spec.token_embedding.floats(), token, column, sign);
    }
  }
  scale_value(spec, 0, 0x1p9F);
  scale_value(spec, 1, 0x1p-7F);
  return spec;
}

class Fp8Cache : public BackendTest {
 protected:
  BackendConfig usual_config() const {
    BackendConfig usual = config();
    usual.fp8_cache = false;
    return usual;
  }
};

TEST_P(Fp8Cache, TakesOneByteForEachElement) {
  for (const char* model : {"llama", "head80", "qwen3"}) {
    const ModelSpec spec = random_model(recipe_of(model));
    skip_unless_it_runs(device(), make_plan(spec), config());
    const MemoryUse narrow = device().memory_for(make_plan(spec), config());
    const MemoryUse usual = device().memory_for(make_plan(spec), usual_config());
    EXPECT_EQ(narrow.kv_cache_bytes * size_of(GetParam().dtype), usual.kv_cache_bytes) << model;
    EXPECT_EQ(narrow.weight_bytes, usual.weight_bytes) << model;
  }
}

// With the same codes on both sides, FP8 earns no more tolerance than any other cache.
TEST_P(Fp8Cache, MatchesTheReferenceWhereBothStoreTheSameCodes) {
  for (const auto& [head_size, window] :
       {std::pair{64, 0}, {80, 0}, {128, 0}, {64, 100}, {256, 0}, {512, 100}}) {
    SCOPED_TRACE(concat("head size ", head_size, ", window ", window));
    const ModelSpec spec = model_with_exact_cache(head_size, window);
    const Answers twin = answers_of(load_twin(spec, config()));
    ASSERT_FALSE(near(answers_of({device(), spec, usual_config()}), twin))
        << "the tolerance would hide a cache that is not rounded";
    EXPECT_TRUE(near(answers_of(load(spec)), twin));
  }
}

TEST_P(Fp8Cache, ScalesDivideWhatIsStoredAndMultiplyWhatIsRead) {
  ModelSpec spec = model_with_exact_cache(64, 0);
  spec.layers.front().key_scale = 0x1p-3F;
  spec.layers.front().value_scale = 4;
  Plan plan = make_plan(spec);
  ThreadPool pool(1);
  scale_fp8_cache(spec, plan, pool);
  const Answers twin = answers_of({*open_cpu_device(0, cpu::kReferenceKernels), plan, config()});
  ASSERT_FALSE(near(answers_of(load(spec)), twin)) << "the tolerance would hide unused scales";
  EXPECT_TRUE(near(answers_of({device(), plan, config()}), twin));
}

using Fp8CacheModels = Fp8Cache;

// Elsewhere two correct back ends store different codes for some elements, since what comes before
// differs in its last bits. At worst their noises are independent, and √2 times one of them apart.
TEST_P(Fp8CacheModels, AreAsNearTheReferenceAsItsOwnNoiseAllows) {
  const ModelSpec spec = random_model(recipe_of(GetParam().model));
  const Answers actual = answers_of(load(spec));
  const Answers usual = answers_of({device(), spec, usual_config()});
  const Answers twin = answers_of(load_twin(spec, config()));
  const Answers twin_usual = answers_of(load_twin(spec, usual_config()));

  for (const RowKind kind : {RowKind::kPrompt, RowKind::kGenerated}) {
    SCOPED_TRACE(kind == RowKind::kPrompt ? "prompt rows" : "generated rows");
    expect_within_noise({of_kind(actual, kind), of_kind(usual, kind)},
                        {of_kind(twin, kind), of_kind(twin_usual, kind)});
  }
}

INSTANTIATE_TEST_SUITE_P(, Fp8Cache, testing::ValuesIn(fp8_cache_targets()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Fp8CacheModels, testing::ValuesIn(fp8_cache_targets_with_models()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfuse::test
