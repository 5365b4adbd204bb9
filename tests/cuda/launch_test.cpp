// How decode is launched changes no result, and a kernel that cannot finish does no harm.
#include <gmock/gmock.h>

#include <bit>
#include <future>

#include "cuda/common/handles.h"
#include "cuda/common/spin_limit.h"
#include "cuda/gemm/gemm.h"
#include "fixture.h"

namespace warpfuse::test {
namespace {

class CudaLaunch : public CudaTest {
 protected:
  static std::vector<float> logits_with(const ModelSpec& spec, const CudaOptions& options) {
    Driver driver(*open_cuda_device(0, options), spec, config());
    return exercise(driver);
  }

  // Every kind of block, and gathered inputs.
  static Recipe quantised() {
    using enum QuantType;
    Recipe recipe = llama_like(sizes_with(64));
    const Coding ordered{{kInt4, 128}, 1};
    const Coding halves{{kInt4, 32}};
    recipe.codings = {ordered, ordered, ordered, {{kFp8, 64}}, halves, halves, {{kInt8, 512}, 2}};
    recipe.head_coding = {{kInt8, 32}};
    return recipe;
  }

  static std::vector<Recipe> recipes() {
    return {gpt2_like(sizes_with(64)), qwen3_like(sizes_with(128)), quantised()};
  }

  static void expect_usual_logits(CudaOptions options) {
    const CudaOptions usual = CudaOptions::from_environment();
    options.spin_seconds = usual.spin_seconds;
    for (const Recipe& recipe : recipes()) {
      const ModelSpec spec = random_model(recipe);
      EXPECT_TRUE(logits_with(spec, options) == logits_with(spec, usual))
          << "with heads of " << recipe.sizes.head_size
          << (recipe.codings.empty() ? "" : ", quantised");
    }
  }
};

TEST_F(CudaLaunch, FitsInTheSharedMemoryOfSmallGpus) {
  expect_usual_logits({.shared_bytes = 99 * 1024});
}

// One row's input leaves room for a ring of two buffers, and then for none.
TEST_F(CudaLaunch, FitsWideInputsThere) {
  for (const int mlp_size : {20000, 28672, 33000}) {
    for (Recipe wide : {llama_like(sizes_with(64)), quantised()}) {
      wide.sizes.hidden_size = 64;
      wide.sizes.mlp_size = mlp_size;
      const ModelSpec spec = random_model(wide);
      EXPECT_TRUE(logits_with(spec, {.shared_bytes = 99 * 1024}) == logits_with(spec, {}))
          << mlp_size;
    }
  }
}

TEST_F(CudaLaunch, GivesTheSameBitsOnAnyGrid) {
  for (const int multiprocessors : {1, 7, 11})
    expect_usual_logits({.multiprocessors = multiprocessors});
}

// Small enough for compute-sanitizer's race checker, and each ring goes round many times.
TEST_F(CudaLaunch, RepeatsItselfOnATinyGpu) {
  CudaOptions tiny = CudaOptions::from_environment();
  tiny.multiprocessors = 3;
  tiny.shared_bytes = 99 * 1024;
  for (Recipe recipe : recipes()) {
    recipe.sizes.vocab_size = 300;
    recipe.sizes.hidden_size = 96;
    recipe.sizes.mlp_size = 600;
    Driver driver(*open_cuda_device(0, tiny), random_model(recipe), config());
    EXPECT_TRUE(exercise(driver) == exercise(driver));
  }
}

TEST_F(CudaLaunch, GivesTheSameBitsWithALaunchPerStage) {
  expect_usual_logits({.launch_per_stage = true});
}

// Beyond kMergedSplits splits the merge takes several turns.
TEST_F(CudaLaunch, LongContextAgreesWithFp32AloneAndInABatch) {
  constexpr int kPrompt = 3900;
  Sizes sizes = sizes_with(128);
  sizes.max_positions = 4096;
  const ModelSpec spec = random_model(qwen2_like(sizes, {0, 2000}));
  const auto last_logits = [&](DType dtype, int rows) {
    Driver driver(
        *open_cuda_device(0), spec,
        {.dtype = dtype, .max_context = 4096, .slots = 1, .pages = 32, .max_rows = kPrompt});
    driver.open(0);
    driver.step(
        {{0, RowKind::kPrompt, random_tokens(kPrompt, sizes.vocab_size, 1), Ask::kNothing}});
    Answers answers;
    for (int done = 0; done < 4; done += rows) {
      answers = driver.step({{0, RowKind::kGenerated, std::vector<int32_t>(rows, 5)}});
    }
    return answers.back().logits;
  };
  const std::vector<float> alone = last_logits(DType::kF16, 1);
  EXPECT_TRUE(alone == last_logits(DType::kF16, 4));
  // Logits are of size 1, and this is the back-end suite's bound of 32 roundings.
  EXPECT_THAT(alone,
              testing::Pointwise(testing::FloatNear(32 * 0x1p-11F), last_logits(DType::kF32, 4)));
}

TEST_F(CudaLaunch, RefusesTooLittleSharedMemory) {
  const ModelSpec spec = random_model({});
  EXPECT_THAT([&] { logits_with(spec, {.shared_bytes = 48 * 1024}); },
              testing::ThrowsMessage<DeviceError>(testing::HasSubstr("shared memory")));
}

TEST_F(CudaLaunch, TwoModelsShareTheGpu) {
  const ModelSpec spec = random_model(llama_like(sizes_with(64)));
  const std::vector<float> alone = logits_with(spec, {});
  const auto repeats = [&] {
    Driver driver(*open_cuda_device(0), spec, config());
    int same = 0;
    for (int run = 0; run < 20; ++run) same += exercise(driver) == alone ? 1 : 0;
    return same;
  };
  auto other = std::async(std::launch::async, repeats);
  EXPECT_EQ(repeats(), 20);
  EXPECT_EQ(other.get(), 20);
}

TEST_F(CudaLaunch, MissedDeadlineIsAnErrorThatLeavesTheGpuUsable) {
  const ModelSpec spec = random_model(llama_like(sizes_with(64)));
  const std::vector<float> before = logits_with(spec, {});
  for (const size_t rows : {1, 5, 20}) {
    // Wide decode has no wait that could be missed.
    if (rows == 20 && cuda::has_sm90_kernels(cuda::make_stream().get())) break;
    Driver driver(*open_cuda_device(0, {.spin_seconds = 0}), spec, config());
    driver.open(0);
    const Feed feed{0, RowKind::kGenerated, std::vector<int32_t>(rows, 1), Ask::kDraw};
    EXPECT_THAT([&] { driver.step({feed}); },
                testing::ThrowsMessage<DeviceError>(testing::HasSubstr("WARPFUSE_SPIN_SECONDS")));
  }
  EXPECT_TRUE(logits_with(spec, {}) == before);
}

TEST(Stopwatch, CountsCyclesButNoPause) {
  using cuda::Stopwatch;
  Stopwatch watch(0xffffff00U);
  EXPECT_EQ(watch.cycles(0x100), 0x200);  // across the clock's overflow
  EXPECT_EQ(watch.cycles(0xf0000000U), 0x200 + Stopwatch::kLongestGap);
  EXPECT_EQ(watch.cycles(0xf0000005U), 0x205 + Stopwatch::kLongestGap);
}

TEST_F(CudaLaunch, RefusesByNameWhatSm75Lacks) {
  const auto device = open_cuda_device(0);
  if (device->has_bf16()) GTEST_SKIP() << "needs the kernels for sm_75";
  const auto refuses = [&](int head_size, const BackendConfig& settings, const char* name) {
    const Plan plan = make_plan(random_model(llama_like(sizes_with(head_size))));
    EXPECT_THAT([&] { device->load(plan, settings); },
                testing::ThrowsMessage<DeviceError>(testing::HasSubstr(name)));
  };
  BackendConfig fp8_cache = config();
  fp8_cache.fp8_cache = true;
  refuses(64, config(DType::kBF16), "bf16");
  refuses(64, fp8_cache, "cache in fp8");
  refuses(256, config(), "heads larger than 128");
}

TEST_F(CudaLaunch, NanThatLooksLikeAnEmptyMailboxIsStillDelivered) {
  const ModelSpec spec = random_model(gpt2_like(sizes_with(64)));
  set_element(spec.position_embedding, 0, 3, std::bit_cast<float>(0xffffffffU));
  Driver driver(*open_cuda_device(0), spec, config());
  driver.open(0);
  EXPECT_FALSE(driver.step({{0, RowKind::kGenerated, {1}, Ask::kDraw}}).front().result.finite);
}

TEST_F(CudaLaunch, NamesAGpuThatIsNotThere) {
  EXPECT_THAT([] { open_cuda_device(4096); },
              testing::ThrowsMessage<DeviceError>(testing::HasSubstr("cuda:4096")));
}

}  // namespace
}  // namespace warpfuse::test
