// Single kernels, on inputs that random models do not reach.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "core/host_memory.h"
#include "cpu/kernels.h"
#include "support/dequantized.h"
#include "support/random_codes.h"

namespace warpfuse::cpu {
namespace {

using test::view_of;

std::vector<float> normal_values(size_t count, float mean = 0) {
  std::mt19937 random(count);
  std::normal_distribution<float> normal(mean);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

struct OwnedMatrix {
  OwnedMatrix(DType dtype, int rows, const std::vector<Matrix>& parts, WeightFormat format = {})
      : matrix{.dtype = dtype, .rows = rows, .columns = parts[0].columns(), .format = format},
        memory(matrix.bytes()),
        scales(matrix.scale_count()) {
    matrix.data = memory.data();
    matrix.scales = scales.data();
    for (int panel = 0; panel * kPanelRows < rows; ++panel)
      matrix.pack_panel(panel, parts, {format});
  }

  PackedMatrix matrix;
  HostMemory memory;
  std::vector<GroupScale> scales;
};

constexpr WeightFormat kFormats[] = {{Codes::kInt8, 32},
                                     {Codes::kInt8, 512},
                                     {Codes::kFp8, 64},
                                     {Codes::kInt4, 32},
                                     {Codes::kInt4, 128}};

TEST(PackedMatrix, StacksPartsAndRoundsToNearest) {
  const std::vector<float> values = normal_values(21 * 21);
  const TensorView square = view_of(values, 21);
  const std::vector<Matrix> parts = {square.slice_rows(2, 3), square.transposed()};
  const OwnedMatrix fp32(DType::kF32, 24, parts);
  const OwnedMatrix fp16(DType::kF16, 24, parts);
  const OwnedMatrix bf16(DType::kBF16, 24, parts);
  for (int row = 0; row < 24; ++row) {
    for (int column = 0; column < 21; ++column) {
      const float value = row < 3 ? square.at(row + 2, column) : square.at(column, row - 3);
      ASSERT_EQ(fp32.matrix.at(row, column), value);
      ASSERT_EQ(fp16.matrix.at(row, column), f16_to_float(float_to_f16(value)));
      ASSERT_EQ(bf16.matrix.at(row, column), bf16_to_float(float_to_bf16(value)));
    }
  }
}

TEST(PackedMatrix, StacksCodesThatMeetWithinAPanel) {
  for (const WeightFormat format : kFormats) {
    const Matrix whole = test::random_codes({27, 75, format}, 1);
    std::vector<float> values(27 * 75);
    whole.read_floats(values.data());
    const OwnedMatrix packed(DType::kF16, 27, {whole.slice_rows(0, 3), whole.slice_rows(3, 24)},
                             format);
    for (int row = 0; row < 2 * kPanelRows; ++row) {
      for (int column = 0; column < 75; ++column) {
        ASSERT_EQ(packed.matrix.at(row, column), row < 27 ? values[row * 75 + column] : 0);
      }
    }
  }
}

TEST(Cutoff, RadixAgreesWithSorting) {
  constexpr float kMax = std::numeric_limits<float>::max();
  constexpr float kTiny = std::numeric_limits<float>::denorm_min();
  const float awkward[] = {0.0F,  -0.0F, kTiny,        -kTiny, kMax,
                           -kMax, 1,     1 + 0x1p-23F, -1,     -1 - 0x1p-12F};
  std::mt19937 random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    std::vector<Candidate> candidates;
    uint64_t total = 0;
    for (const float score : normal_values(1 + trial % 60)) {
      const float close = 100 + score / 1000;
      candidates.push_back({trial % 3 == 0   ? awkward[random() % 10]
                            : trial % 3 == 1 ? close
                                             : score,
                            random() % 4});
      total += candidates.back().weight;
    }
    const uint64_t limit = 1 + random() % (total + 3);
    std::vector<Candidate> copy = candidates;
    ASSERT_EQ(cutoff_by_radix(candidates, limit), cutoff_by_sorting(copy, limit)) << trial;
  }
}

class Avx2 : public testing::Test {
 protected:
  void SetUp() override {
    if (avx2_kernels() == nullptr) GTEST_SKIP() << "this processor lacks AVX2, FMA or F16C";
  }
};

void expect_the_same_bits_in_every_tile_shape(const PackedMatrix& matrix, int first_input,
                                              float tolerance) {
  constexpr int kRows = 13;
  const size_t inputs = matrix.columns;
  const size_t outputs = matrix.rows;
  std::vector<float> x = normal_values(kRows * inputs);
  const auto multiply = [&](const Kernels& kernels, int rows) {
    std::vector<float> y(rows * outputs, 1);
    kernels.multiply({{x.data(), inputs},
                      {y.data(), outputs},
                      rows,
                      matrix,
                      {0, matrix.rows},
                      {first_input, matrix.columns}});
    return y;
  };
  const std::vector<float> all = multiply(*avx2_kernels(), kRows);
  EXPECT_THAT(
      all, testing::Pointwise(testing::FloatNear(tolerance), multiply(reference_kernels(), kRows)));
  for (int rows = 1; rows < kRows; ++rows) {
    const std::vector<float> some = multiply(*avx2_kernels(), rows);
    EXPECT_TRUE(std::equal(some.begin(), some.end(), all.begin())) << rows << " rows";
  }
}

TEST_F(Avx2, EveryTileShapeGivesARowTheSameBits) {
  constexpr int kOutputs = 7 * kPanelRows;
  constexpr int kInputs = 1100;
  const std::vector<float> weights = normal_values(kOutputs * kInputs);
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    const OwnedMatrix packed(dtype, kOutputs, {view_of(weights, kInputs)});
    expect_the_same_bits_in_every_tile_shape(packed.matrix, 3, 1e-4F);
  }
  for (const WeightFormat format : kFormats) {
    const Matrix codes = test::random_codes({kOutputs, kInputs, format}, 1);
    const OwnedMatrix packed(DType::kF32, kOutputs, {codes}, format);
    // These weights are √1100 times smaller.
    expect_the_same_bits_in_every_tile_shape(packed.matrix, 0, 3e-6F);
  }
}

// Summed in one chain, these products are out by 1.4e-6 of their value.
TEST_F(Avx2, LongSumsKeepTheirAccuracy) {
  constexpr int kInputs = 16384;
  std::vector<float> x = normal_values(kInputs, 2);
  const std::vector<float> weights = normal_values(64 * kInputs, 2);
  const OwnedMatrix packed(DType::kF32, 64, {view_of(weights, kInputs)});
  float fast[64] = {};
  float exact[64] = {};
  avx2_kernels()->multiply({{x.data()}, {fast}, 1, packed.matrix, {0, 64}, {0, kInputs}});
  reference_kernels().multiply({{x.data()}, {exact}, 1, packed.matrix, {0, 64}, {0, kInputs}});
  double squares = 0;
  for (int output = 0; output < 64; ++output)
    squares += std::pow(double{fast[output]} / exact[output] - 1, 2);
  EXPECT_LT(std::sqrt(squares / 64), 4e-7);
}

TEST_F(Avx2, ActivationsHoldOverTheWholeRange) {
  std::vector<float> inputs = {0, 1e-30F, -1e-30F, 1e4F, -1e4F, 1e20F, -1e20F, 3e38F};
  for (int step = -12000; step < 12000; ++step) inputs.push_back(static_cast<float>(step) / 100);
  inputs.push_back(0.5F);  // beyond the last whole vector
  for (const Activation activation :
       {Activation::kSilu, Activation::kGeluTanh, Activation::kGeluErf}) {
    std::vector<float> fast = inputs;
    std::vector<float> exact = inputs;
    avx2_kernels()->activate(activation, fast);
    reference_kernels().activate(activation, exact);
    for (size_t index = 0; index < inputs.size(); ++index) {
      ASSERT_NEAR(fast[index], exact[index], 3e-7 * std::abs(exact[index]) + 3e-8) << inputs[index];
    }
    std::vector<float> nans(9, std::nanf(""));
    avx2_kernels()->activate(activation, nans);
    EXPECT_THAT(nans, testing::Each(testing::IsNan()));
  }
}

}  // namespace
}  // namespace warpfuse::cpu
