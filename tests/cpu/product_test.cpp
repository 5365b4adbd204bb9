// Packing and products, on inputs that random models do not reach.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/error.h"
#include "core/host_memory.h"
#include "cpu/kernel_test.h"
#include "support/dequantized.h"
#include "support/random_codes.h"

namespace warpfuse::cpu {
namespace {

using test::view_of;
using testing::FloatNear;
using testing::Pointwise;
using Values = std::vector<float>;

struct OwnedMatrix {
  OwnedMatrix(DType dtype, const Matrix& source, WeightFormat format = {})
      : matrix{
            .dtype = dtype, .rows = source.rows(), .columns = source.columns(), .format = format},
        memory(matrix.bytes()) {
    matrix.data = memory.data();
    for (int first = 0; first < matrix.rows; first += kPanelRows) {
      const int rows = std::min(kPanelRows, matrix.rows - first);
      const int cut = rows / 3;
      std::vector<PanelSlice> slices = {{source.slice_rows(first + cut, rows - cut), cut}};
      if (cut > 0) slices.push_back({source.slice_rows(first, cut), 0});
      matrix.pack_panel(first / kPanelRows, slices, {format});
    }
  }

  Values row(int index) const {
    Values values(matrix.columns);
    matrix.read_row(index, values.data());
    return values;
  }

  PackedMatrix matrix;
  HostMemory memory;
};

constexpr WeightFormat kFormats[] = {
    {QuantType::kInt8, 32}, {QuantType::kInt8, 512}, {QuantType::kFp8, 64},
    {QuantType::kInt4, 32}, {QuantType::kInt4, 128}, {QuantType::kMxfp4, 32},
    {QuantType::kQ2K, 256}, {QuantType::kQ4K, 32},   {QuantType::kQ4K, 256},
    {QuantType::kQ5K, 256}, {QuantType::kQ6K, 256},  {QuantType::kNvfp4, 512}};
constexpr WeightFormat kPerChannel{QuantType::kInt8, kLargestGroup, true};

// The most columns up to `limit` that a row can have.
int columns_in(WeightFormat format, int limit) {
  return limit - limit % std::max(traits_of(format.type).subgroup, 1);
}

TEST(PackedMatrix, RoundsToNearest) {
  const Values values = normal_values(37 * 37);
  const TensorView source = view_of(values, 37).transposed();
  const OwnedMatrix fp32(DType::kF32, source);
  const OwnedMatrix fp16(DType::kF16, source);
  const OwnedMatrix bf16(DType::kBF16, source);
  for (int row = 0; row < 37; ++row) {
    for (int column = 0; column < 37; ++column) {
      const float value = source.at(row, column);
      ASSERT_EQ(fp32.row(row)[column], value);
      ASSERT_EQ(fp16.row(row)[column], f16_to_float(float_to_f16(value)));
      ASSERT_EQ(bf16.row(row)[column], bf16_to_float(float_to_bf16(value)));
    }
  }
}

TEST(PackedMatrix, KeepsCodesAndPadsWithZeros) {
  for (const WeightFormat format : kFormats) {
    const int columns = columns_in(format, 315);
    const Matrix codes = test::random_codes({43, columns, format}, 1);
    Values values(2 * kPanelRows * columns);
    codes.read_floats(values.data());
    const OwnedMatrix packed(DType::kF16, codes, format);
    for (int row = 0; row < 2 * kPanelRows; ++row) {
      ASSERT_EQ(packed.row(row), Values(&values[row * columns], &values[row * columns] + columns))
          << name_of(format.type) << " row " << row;
    }
  }
}

TEST(PackedMatrix, TakesLittleMoreThanTheBlocksOfAGgufFile) {
  const auto bytes_for_256 = [](WeightFormat format) {
    return PackedMatrix{.rows = kPanelRows, .columns = 256, .format = format}.bytes() / kPanelRows;
  };
  EXPECT_EQ(bytes_for_256({QuantType::kMxfp4, 32}), 136);  // as stored
  EXPECT_EQ(bytes_for_256({QuantType::kInt4, 32}), 160);   // Q4_0 has 144
  EXPECT_EQ(bytes_for_256({QuantType::kInt8, 32}), 288);   // Q8_0 has 272
  EXPECT_EQ(bytes_for_256({QuantType::kQ4K, 256}), 148);   // 144
  EXPECT_EQ(bytes_for_256({QuantType::kQ5K, 256}), 180);   // 176
  EXPECT_EQ(bytes_for_256({QuantType::kQ6K, 256}), 212);   // 210
}

// The operands start as what an earlier product may have left, and y as ones.
Values multiply(const Kernels& kernels, Product product, std::span<const float> x) {
  const int columns = product.matrix.columns;
  const int panels = product.matrix.panels();
  const size_t width = panels * kPanelRows / (product.epilogue == Epilogue::kActivateGated ? 2 : 1);
  const Values no_bias(panels * kPanelRows);
  product.rows = static_cast<int>(x.size()) / columns;
  const HostMemory operands(operand_bytes(product.rows, columns));
  std::memset(operands.data(), 0xff, operands.size());
  Values y(product.rows * width, 1);
  product.operands = operands.data();
  product.aux = product.y = {y.data(), width};
  if (product.bias == nullptr) product.bias = no_bias.data();
  for (int row = 0; row < product.rows; ++row) kernels.prepare(product, row, &x[row * columns]);
  kernels.multiply(product, {0, 1});
  kernels.multiply(product, {1, panels});
  return y;
}

class Products : public KernelTest {
 protected:
  static constexpr int kRows = 14;
  static constexpr int kOutputs = 2 * kPanelRows + 5;
  static constexpr int kInputs = 603;

  static void expect_the_reference_in_every_tile(const Product& product, std::span<const float> x,
                                                 float tolerance) {
    const int columns = product.matrix.columns;
    x = x.first(kRows * columns);
    const Values all = multiply(kernels(), product, x);
    EXPECT_THAT(all, Pointwise(FloatNear(tolerance), multiply(kReferenceKernels, product, x)));
    for (const int rows : {1, 2, 3, 5, 8, 9}) {
      const Values some = multiply(kernels(), product, x.last(rows * columns));
      EXPECT_TRUE(std::equal(some.rbegin(), some.rend(), all.rbegin())) << rows << " rows";
    }
  }

  static OwnedMatrix coded(WeightFormat format) {
    return {DType::kF16, test::random_codes({kOutputs, columns_in(format, kInputs), format}, 1),
            format};
  }

  const Values x_ = normal_values(kRows * kInputs);
};

TEST_P(Products, OfFloats) {
  const Values weights = normal_values(kOutputs * kInputs);
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    const OwnedMatrix packed(dtype, view_of(weights, kInputs));
    expect_the_reference_in_every_tile({packed.matrix}, x_, 1e-4F);
  }
}

// These weights are √603 times smaller, so the results are about 1.
TEST_P(Products, OfCodesWithExactInputs) {
  for (const WeightFormat format : kFormats) {
    SCOPED_TRACE(concat(warpfuse::name_of(format.type), ' ', format.group_size));
    expect_the_reference_in_every_tile({.matrix = coded(format).matrix, .exact = true}, x_, 3e-6F);
  }
}

// A level is 3 / 32767 wide, so an input's error has a deviation of 2.6e-5. FP16's is 2e-4.
TEST_P(Products, OfCodesWithInputsIn16Bits) {
  for (const WeightFormat format : kFormats) {
    SCOPED_TRACE(concat(warpfuse::name_of(format.type), ' ', format.group_size));
    expect_the_reference_in_every_tile({coded(format).matrix}, x_, 1.5e-4F);
  }
}

// A GGUF file has such groups wherever weights were pruned.
TEST_P(Products, OfGroupsWithAScaleOfZero) {
  for (const WeightFormat format : kFormats) {
    const OwnedMatrix packed = coded(format);
    for (int column = 0; column < packed.matrix.columns; column += format.group_size) {
      with_quant_type(format.type, [&]<QuantType kType>() {
        std::memset(static_cast<void*>(packed.matrix.scales_at<kType>(column)), 0,
                    group_scale_bytes(kType));
      });
    }
    for (const bool exact : {false, true}) {
      const Values y = multiply(kernels(), {.matrix = packed.matrix, .exact = exact},
                                std::span(x_).first(packed.matrix.columns));
      EXPECT_THAT(Values(y.begin(), y.begin() + kPanelRows), testing::Each(0));
    }
  }
}

// Inputs are whole multiples of the scale, so that both sides give them the same levels.
TEST_P(Products, OfInt8PromptsWithOutliersInSomeRows) {
  constexpr float kScale = 0x1p-7F;
  Values x = x_;
  for (float& value : x) value = std::round(value * 50) * kScale;
  const float outliers[] = {128, -129, 383, -384, 32512, -32513, 1000};
  for (int index = 0; index < 7; ++index) x[index * 1301 + 602] = outliers[index] * kScale;
  for (const bool keeps : {false, true}) {
    const RowQuantizer quantizer{QuantType::kInt8, kScale, keeps};
    expect_the_reference_in_every_tile(
        {.matrix = coded(kPerChannel).matrix, .quantizer = quantizer}, x, 1e-5F);
  }
}

TEST_P(Products, OfQuantisedPromptsWithScalesOfTheirOwn) {
  for (const WeightFormat format : {kPerChannel, WeightFormat{QuantType::kFp8, 128}}) {
    expect_the_reference_in_every_tile({.matrix = coded(format).matrix, .quantizer = {format.type}},
                                       x_, 3e-6F);
  }
}

TEST_P(Products, OfTheLargestLevelsDoNotOverflow) {
  constexpr int kColumns = 4096;
  const Values ones(kPanelRows * kColumns, 1);
  for (const WeightFormat format : {WeightFormat{QuantType::kInt8, 128}, kPerChannel}) {
    const OwnedMatrix packed(DType::kF16, view_of(ones, kColumns), format);
    const RowQuantizer quantizer{format.per_channel ? QuantType::kInt8 : QuantType::kNone};
    for (const float input : {1.0F, -1.0F}) {
      const Product product{.matrix = packed.matrix, .quantizer = quantizer};
      EXPECT_NEAR(multiply(kernels(), product, Values(kColumns, input))[0] / kColumns, input, 1e-3);
    }
  }
}

TEST_P(Products, PassOnInputsThatAreNotFiniteToTheirOwnRowAlone) {
  const OwnedMatrix grouped = coded({QuantType::kInt4, 64});
  const OwnedMatrix per_channel = coded(kPerChannel);
  const OwnedMatrix with_minimums = coded({QuantType::kQ4K, 256});
  const OwnedMatrix mxfp4 = coded({QuantType::kMxfp4, 32});
  for (const Product& product :
       {Product{grouped.matrix}, Product{with_minimums.matrix}, Product{mxfp4.matrix},
        Product{.matrix = per_channel.matrix, .quantizer = {QuantType::kInt8, 0, true}}}) {
    const int columns = product.matrix.columns;
    Values x(x_.begin(), x_.begin() + kRows * columns);
    const Values clean = multiply(kernels(), product, x);
    const size_t width = clean.size() / kRows;
    for (const float poison : {std::nanf(""), -std::numeric_limits<float>::infinity()}) {
      x[columns - 1] = poison;
      const Values y = multiply(kernels(), product, x);
      EXPECT_TRUE(std::none_of(&y[0], &y[kOutputs], [](float v) { return std::isfinite(v); }));
      EXPECT_TRUE(std::equal(y.begin() + width, y.end(), clean.begin() + width));
    }
    EXPECT_THAT(multiply(kernels(), product, Values(columns)), testing::Each(0));
  }
}

TEST_P(Products, RunTheirEpilogues) {
  const OwnedMatrix packed = coded({QuantType::kFp8, 64});
  const Values bias = normal_values(3 * kPanelRows);
  for (const Epilogue epilogue : {Epilogue::kStore, Epilogue::kAddResidual, Epilogue::kActivate,
                                  Epilogue::kActivateGated, Epilogue::kActivateTimes}) {
    expect_the_reference_in_every_tile(
        {.matrix = packed.matrix, .bias = bias.data(), .epilogue = epilogue}, x_, 1e-5F);
  }
}

// Summed in one chain, these products are out by 1.4e-6 of their value.
TEST_P(Products, KeepTheirAccuracyOverManyInputs) {
  constexpr int kColumns = 16384;
  const Values x = normal_values(kColumns, 2);
  const Values weights = normal_values(64 * kColumns, 2);
  const OwnedMatrix packed(DType::kF32, view_of(weights, kColumns));
  const Values fast = multiply(kernels(), {packed.matrix}, x);
  const Values exact = multiply(kReferenceKernels, {packed.matrix}, x);
  double squares = 0;
  for (int output = 0; output < 64; ++output) {
    squares += std::pow(double{fast[output]} / exact[output] - 1, 2);
  }
  EXPECT_LT(std::sqrt(squares / 64), 4e-7);
}

// A matrix of one column, times 1.
TEST_P(Products, ReadEveryFp16Number) {
  Values numbers;
  for (int bits = 0; bits < 1 << 16; ++bits) numbers.push_back(f16_to_float(bits));
  const OwnedMatrix packed(DType::kF16, view_of(numbers, 1));
  EXPECT_THAT(multiply(kernels(), {packed.matrix}, Values{1}),
              Pointwise(testing::NanSensitiveFloatNear(0), numbers));
}

TEST_P(Products, ActivateOverTheWholeRange) {
  Values inputs = {0, 1e-30F, -1e-30F, 1e4F, -1e4F, 1e20F, -1e20F, 3e38F};
  for (int step = -12000; step < 12000; ++step) inputs.push_back(static_cast<float>(step) / 100);
  const OwnedMatrix packed(DType::kF32, view_of(inputs, 1));
  for (const Activation activation :
       {Activation::kSilu, Activation::kGeluTanh, Activation::kGeluErf}) {
    const Product product{
        .matrix = packed.matrix, .epilogue = Epilogue::kActivate, .activation = activation};
    const Values fast = multiply(kernels(), product, Values{1});
    const Values exact = multiply(kReferenceKernels, product, Values{1});
    for (size_t index = 0; index < inputs.size(); ++index) {
      ASSERT_NEAR(fast[index], exact[index], 3e-7 * std::abs(exact[index]) + 3e-8) << inputs[index];
    }
    EXPECT_THAT(multiply(kernels(), product, Values{std::nanf("")}),
                testing::Each(testing::IsNan()));
  }
}

INSTANTIATE_TEST_SUITE_P(, Products, KernelTest::names(), KernelTest::label);

}  // namespace
}  // namespace warpfuse::cpu
