// One Linear on quantised rows. In a whole model, rounding noise would hide small faults.
#include <cmath>
#include <limits>
#include <random>

#include "cuda/fixture.h"
#include "cuda/gemm/gemm.h"
#include "cuda/prefill_rig.h"
#include "quant/whole_rows.h"
#include "support/dequantized.h"

namespace warpfuse::test {
namespace {

// Both have an odd number of blocks, and a short last one.
constexpr int kHidden = 552;
constexpr int kUnits = 700;
constexpr int kRows = 499;

// On a small model, these make the GEMM choose 64, 128 and 256 rows.
constexpr int kGpuSizes[] = {0, 48, 24, 2};

struct Weights {
  const char* name;
  WeightRecipe recipe;
  Coding stored;
  float fixed_scale = 0;
};

using enum QuantType;

const Weights kWeights[] = {
    {"fp8", {kFp8, {}, kFp8}},
    {"int8", {kInt8, {}, kInt8}},
    {"fp8_copy", {kInt4, {}, kFp8}},
    {"fp8_in_groups_of_128", {{}, {}, kFp8}, {{kFp8, 128}}},
    {"fp8_in_groups_of_256", {{}, {}, kFp8}, {{kFp8, 256}}},
    {"fp8_with_a_fixed_scale", {kFp8, {}, kFp8}, {}, 0.01F},
    {"int8_with_a_fixed_scale", {kInt8, {}, kInt8}, {}, 0.03F},
};

std::vector<uint16_t> halves_of(const std::vector<float>& values) {
  std::vector<uint16_t> halves(values.size());
  std::ranges::transform(values, halves.begin(), float_to_f16);
  return halves;
}

// Whether a last bit could send one of the inputs to another level.
bool has_tie(const RowQuantizer& quantizer, std::span<const float> row) {
  float largest = 0;
  float mean = 0;
  for (const float x : row) {
    largest = std::max(largest, std::abs(x));
    mean += std::abs(x) / static_cast<float>(row.size());
  }
  const float scale = quantizer.scale(largest, mean);
  return std::ranges::any_of(row, [&](float x) {
    return quantizer.level(x / scale * (1 - 0x1p-21F)) !=
           quantizer.level(x / scale * (1 + 0x1p-21F));
  });
}

class CudaQuantizedProduct : public CudaTest, public testing::WithParamInterface<Weights> {
 protected:
  static constexpr int kUp = 4;  // of the stages, and of the ops
  static constexpr int kDown = 5;

  void SetUp() override {
    CudaTest::SetUp();
    if (IsSkipped()) return;
    if (!open_cuda_device(0)->quantizes_inputs()) GTEST_SKIP() << "needs Hopper's kernels";
    Recipe recipe = llama_like({67, kHidden, kUnits, 1, 1, 32, 1, kRows});
    recipe.codings = {GetParam().stored};
    spec_ = random_model(recipe);
    plan_ = plan_for(spec_, GetParam().recipe);
    if (GetParam().fixed_scale == 0) return;
    for (const int index : {kUp, kDown}) {
      RowQuantizer& inputs = stage(index).prefill_quantizer;
      inputs = {inputs.type, GetParam().fixed_scale};
    }
  }

  Linear& stage(int index) { return std::get<Linear>(plan_.stages[index]); }

  // [row][pitch], exact in FP16. Rows differ in size, one is zero, and some have an outlier.
  static std::vector<float> random_rows(int columns, int pitch) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    std::vector<float> values(kRows * pitch);
    for (int row = 1; row < kRows; ++row) {
      float* x = &values[row * pitch];
      for (int i = 0; i < columns; ++i) x[i] = std::ldexp(normal(random), row % 5 - 2);
      if (row % 45 == 5) x[row % 2 == 0 ? row : columns - 1] = row % 4 < 2 ? 300 : -40;
    }
    for (float& value : values) value = f16_to_float(float_to_f16(value));
    return values;
  }

  // `outputs` has a gated Linear's parts interleaved. `share` is of the root of the products'
  // summed squares.
  static void expect_products(const Linear& stage, std::vector<float> inputs,
                              const std::vector<float>& outputs, double share) {
    const int columns = stage.inputs();
    const int parts = static_cast<int>(stage.parts.size());
    Encoding encoding = stage.prefill_copy.value_or(stage.encoding);
    std::vector<std::vector<float>> weights;
    for (const Projection& part : stage.parts)
      weights.push_back(dequantized(part.weight, encoding));
    const std::vector<float> column_scales = encoding.padded(encoding.column_scales, columns);

    int checked = 0;
    int failures = 0;
    for (int row = 0; row < kRows; ++row) {
      const std::span x(&inputs[row * inputs.size() / kRows], columns);
      // The GPU's norm rounds differently from the one here.
      if (stage.prologue && has_tie(stage.prefill_quantizer, x)) continue;
      ++checked;
      round_inputs(stage.prefill_quantizer, x);
      for (int output = row % 3; output < stage.outputs(); output += 3) {
        const float* w = &weights[output % parts][output / parts * columns];
        double sum = 0;
        double squares = 0;
        for (int i = 0; i < columns; ++i) {
          const double product = double{x[i]} * w[i] * column_scales[i];
          sum += product, squares += product * product;
        }
        const float actual = outputs[row * outputs.size() / kRows + output];
        if (std::abs(actual - sum) <= share * std::sqrt(squares)) continue;
        ADD_FAILURE() << "row " << row << ", output " << output << ": " << actual << " for " << sum;
        ASSERT_LT(++failures, 8);
      }
    }
    EXPECT_GT(checked, kRows * 3 / 4);
  }

  // Gives the residual, which starts as zeros.
  std::vector<float> run_down(const std::vector<float>& inputs, int multiprocessors = 0) const {
    const PrefillRig rig(plan_, DType::kF16, kRows, multiprocessors);
    const cuda::LinearOp& op = rig.ops()[kDown].linear;
    rig.write(op.input, halves_of(inputs));
    rig.run(rig.ops().subspan(kDown, 1));
    return rig.read<float>(op.output, kRows * 2 * op.pairs());
  }

  // Gives the sums ahead of the activation.
  std::vector<float> run_up(const std::vector<float>& residual, int multiprocessors) const {
    const PrefillRig rig(plan_, DType::kF16, kRows, multiprocessors);
    cuda::PassOp op = rig.ops()[kUp];
    const size_t count = kRows * 2 * op.linear.pairs();
    const cuda::DeviceMemory sums = cuda::allocate_device(count * sizeof(float));
    op.linear.epilogue = Epilogue::kStore;
    op.linear.output = sums.get();
    rig.write(op.linear.input, residual);
    rig.run({&op, 1});
    return rig.read<float>(sums.get(), count);
  }

  ModelSpec spec_;
  Plan plan_;
};

// FP8's sums keep about 14 bits. Behind a norm, the scales differ in their last bits too.
constexpr double kRoughly = 0x1p-5;
constexpr double kExactly = 1e-5;

TEST_P(CudaQuantizedProduct, OfPlainInputs) {
  const std::vector<float> inputs = random_rows(kUnits, round_up(kUnits, cuda::kBlockColumns));
  const std::vector<float> outputs = run_down(inputs);
  expect_products(stage(kDown), inputs, outputs,
                  stage(kDown).prefill_quantizer.type == kInt8 ? kExactly : kRoughly);
  for (const int size : kGpuSizes) EXPECT_TRUE(run_down(inputs, size) == outputs) << size;
}

TEST_P(CudaQuantizedProduct, OfNormedInputs) {
  constexpr int kPitch = round_up(kHidden, cuda::kBlockColumns);
  const std::vector<float> residual = random_rows(kHidden, kPitch);
  const Norm& norm = stage(kUp).prologue;
  std::vector<float> normed = residual;
  for (int row = 0; row < kRows; ++row) {
    float* x = &normed[row * kPitch];
    const double squares = std::inner_product(x, x + kHidden, x, 0.0);
    const double scale = 1 / std::sqrt(squares / kHidden + norm.epsilon);
    for (int i = 0; i < kHidden; ++i) x[i] = static_cast<float>(x[i] * scale * norm.gain.at(0, i));
  }
  const std::vector<float> outputs = run_up(residual, 0);
  expect_products(stage(kUp), normed, outputs, kRoughly);
  for (const int size : kGpuSizes) EXPECT_TRUE(run_up(residual, size) == outputs) << size;
}

TEST_P(CudaQuantizedProduct, APlainGemmRoundsTheSameSums) {
  const std::vector<float> inputs = random_rows(kUnits, round_up(kUnits, cuda::kBlockColumns));
  const std::vector<float> sums = run_down(inputs);
  const PrefillRig rig(plan_, DType::kF16, kRows);
  cuda::PassOp op = rig.ops()[kDown];
  op.linear.epilogue = Epilogue::kStoreOperand;
  rig.write(op.linear.input, halves_of(inputs));
  launch_sm90_quantize(rig.context(), op, rig.pass());
  launch_sm90_gemm(rig.context(), op, rig.pass());
  const std::vector<uint16_t> rounded = rig.read<uint16_t>(op.linear.output, sums.size());
  EXPECT_TRUE(std::ranges::equal(rounded, halves_of(sums), {}, f16_to_float, f16_to_float));
}

TEST_P(CudaQuantizedProduct, OnlyTheRowOfAnInputThatIsNotFiniteIsSpoilt) {
  constexpr int kPitch = round_up(kUnits, cuda::kBlockColumns);
  std::vector<float> inputs = random_rows(kUnits, kPitch);
  inputs[7 * kPitch + 3] = std::numeric_limits<float>::infinity();
  inputs[8 * kPitch + 690] = std::numeric_limits<float>::quiet_NaN();
  const std::vector<float> outputs = run_down(inputs);
  for (int row = 0; row < kRows; ++row) {
    EXPECT_EQ(std::isnan(outputs[row * outputs.size() / kRows]), row == 7 || row == 8) << row;
  }
}

INSTANTIATE_TEST_SUITE_P(, CudaQuantizedProduct, testing::ValuesIn(kWeights),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace warpfuse::test
