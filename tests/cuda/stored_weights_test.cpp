// Decode multiplies by a checkpoint's exact weights, which no 16-bit type could hold.
#include <cmath>

#include "fixture.h"

namespace warpfuse::test {
namespace {

class CudaStoredWeights : public CudaTest {
 protected:
  static constexpr int kHidden = 1056;  // with a short last block
  static constexpr int kTokens = 70;

  static float sign_at(int token, int column) {
    return mix_bits(token * kHidden + column) % 2 == 0 ? 1 : -1;
  }

  template <class Value>
  static void fill(const TensorView& tensor, Value value) {
    for (int row = 0; row < tensor.rows; ++row) {
      for (int column = 0; column < tensor.columns; ++column)
        set_element(tensor, row, column, value(row, column));
    }
  }

  // Its head takes a token's signs, so no activation is rounded.
  static ModelSpec model_with_head(WeightFormat format) {
    ModelSpec spec =
        random_model({.sizes = {kTokens, kHidden, 64, 1, 1, 64, 1, 512}, .head_coding = {format}});
    fill(spec.token_embedding.floats(), sign_at);
    fill(spec.layers[0].output.weight.floats(), [](int, int) { return 0; });
    fill(spec.layers[0].down.weight.floats(), [](int, int) { return 0; });
    fill(spec.final_norm.gain, [](int, int) { return 1; });
    spec.final_norm.epsilon = 0;
    return spec;
  }

  static void expect_exact_logits(const ModelSpec& spec, DType dtype) {
    std::vector<float> weights(kTokens * kHidden);
    spec.head.weight.read_floats(weights.data());
    Driver driver(*open_cuda_device(0), spec, config(dtype));
    driver.open(0);
    for (const int rows : {1, 5, 40}) {
      const std::vector<int32_t> tokens = random_tokens(rows, kTokens, rows);
      const Answers answers = driver.step({{0, RowKind::kGenerated, tokens}});
      for (int index = 0; index < rows * kTokens; ++index) {
        const int row = index / kTokens, output = index % kTokens;
        double sum = 0, squares = 0;
        for (int column = 0; column < kHidden; ++column) {
          const double weight = weights[output * kHidden + column];
          sum += weight * sign_at(tokens[row], column), squares += weight * weight;
        }
        // Weights in FP16 would be ten times as far off.
        ASSERT_NEAR(answers[row].logits[output], sum, 2e-5 * std::sqrt(squares)) << rows << " rows";
      }
    }
  }
};

TEST_F(CudaStoredWeights, AreExactInEveryType) {
  using enum QuantType;
  for (const WeightFormat format : {WeightFormat{kInt4, 32},
                                    {kInt8, 32},
                                    {kMxfp4, 32},
                                    {kNvfp4, 512},
                                    {kQ2K, 256},
                                    {kQ4K, 32},
                                    {kQ4K, 256},
                                    {kQ5K, 32},
                                    {kQ5K, 256},
                                    {kQ6K, 256}}) {
    SCOPED_TRACE(concat(name_of(format.type), " in groups of ", format.group_size));
    const ModelSpec spec = model_with_head(format);
    for (const DType dtype : sixteen_bit_types()) expect_exact_logits(spec, dtype);
  }
}

}  // namespace
}  // namespace warpfuse::test
