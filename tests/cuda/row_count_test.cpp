// Each number of generated rows has a kernel of its own, and all add in the same order.
#include <gmock/gmock.h>

#include "cuda/decode/decode.h"
#include "fixture.h"

namespace warpfuse::test {
namespace {

class CudaRowCount : public CudaTest {
 protected:
  // Of one sequence after a prompt, `rows` at a step.
  static std::vector<float> logits_by(int rows, Driver& driver) {
    const std::vector<int32_t> tokens = random_tokens(cuda::kWideRows, driver.vocab_size(), 2);
    driver.open(0);
    driver.step({{0, RowKind::kPrompt, random_tokens(45, driver.vocab_size(), 1), Ask::kNothing}});
    std::vector<float> logits;
    for (std::span left(tokens); !left.empty();) {
      const auto next = left.first(std::min<size_t>(rows, left.size()));
      left = left.subspan(next.size());
      for (const Answer& answer :
           driver.step({{0, RowKind::kGenerated, {next.begin(), next.end()}}}))
        logits.insert(logits.end(), answer.logits.begin(), answer.logits.end());
    }
    return logits;
  }

  static void expect_equal_bits(const Recipe& recipe, const BackendConfig& config,
                                const CudaOptions& options = {}) {
    Driver driver(*open_cuda_device(0, options), random_model(recipe), config);
    const std::vector<float> alone = logits_by(1, driver);
    ASSERT_TRUE(std::ranges::all_of(alone, [](float logit) { return std::isfinite(logit); }));
    for (const int rows : {2, 3, 7, 8, 9, 17, 33, 65, 129, 256})
      EXPECT_TRUE(logits_by(rows, driver) == alone) << rows << " rows";
  }
};

// These widths give matrices of 8, 4, 2 and 1 splits of K, whose chains differ in length.
TEST_F(CudaRowCount, ChangesNoBitForAnySplitOfK) {
  for (const auto& [hidden, mlp, vocab] : {std::tuple{2624, 2200, 8500}, {320, 4300, 5000}}) {
    SCOPED_TRACE(hidden);
    Sizes sizes = sizes_with(128);
    sizes.hidden_size = hidden, sizes.mlp_size = mlp, sizes.vocab_size = vocab, sizes.layers = 1;
    expect_equal_bits(llama_like(sizes), config(sixteen_bit_types().back()));
    // With so few CTAs, most carry on from another's sums.
    expect_equal_bits(gpt2_like(sizes), config(DType::kF16), {.multiprocessors = 23});
  }
}

TEST_F(CudaRowCount, ChangesNoBitInAnyFormat) {
  using enum QuantType;
  Sizes sizes = sizes_with(64);
  sizes.mlp_size = 4320;
  for (const WeightFormat format : {WeightFormat{kInt4, 32},
                                    {kInt4, 64},
                                    {kInt4, 128},
                                    {kInt8, 32},
                                    {kInt8, 512},
                                    {kFp8, 128},
                                    {kMxfp4, 32},
                                    {kQ2K, 256},
                                    {kQ4K, 256},
                                    {kQ5K, 32},
                                    {kQ6K, 256}}) {
    SCOPED_TRACE(concat(name_of(format.type), " in groups of ", format.group_size));
    Recipe recipe = llama_like(sizes);
    recipe.codings.assign(7, {format});
    for (const DType dtype : sixteen_bit_types()) expect_equal_bits(recipe, config(dtype));
  }
}

TEST_F(CudaRowCount, ChangesNoBitWithHeadNormsAWindowOrAnFp8Cache) {
  for (const bool fp8_cache : {false, true}) {
    BackendConfig settings = config();
    settings.fp8_cache = fp8_cache;
    expect_equal_bits(qwen3_like(sizes_with(80)), settings);
    expect_equal_bits(qwen2_like(sizes_with(64), {0, 20}), settings);
  }
}

}  // namespace
}  // namespace warpfuse::test
