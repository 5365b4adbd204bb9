// What codes and scales mean, and the views of stored matrices.
#include "quant/format.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "quant/coded_rows.h"
#include "quant/matrix.h"
#include "support/random_codes.h"

namespace warpfuse {
namespace {

constexpr int kLargestCode = 0x7e;  // of the finite, positive E4M3 codes

// From the definition: a sign, four bits of exponent with a bias of 7, and three of mantissa.
float e4m3_by_definition(int code) {
  const int exponent = code >> 3 & 15;
  const float fraction = static_cast<float>(code & 7) / 8;
  const float size =
      exponent == 0 ? std::ldexp(fraction, -6) : std::ldexp(1 + fraction, exponent - 7);
  return code < 0x80 ? size : -size;
}

TEST(E4m3, EveryFiniteCodeHasItsValueAndComesBack) {
  for (int code = 0; code < 256; ++code) {
    if ((code & 0x7f) > kLargestCode) continue;
    EXPECT_EQ(e4m3_to_float(code), e4m3_by_definition(code)) << code;
    EXPECT_EQ(float_to_e4m3(e4m3_by_definition(code)), code);
  }
  EXPECT_EQ(e4m3_by_definition(kLargestCode), kLargestE4m3);
}

TEST(E4m3, RoundsToNearestWithTiesToEvenBetweenAllNeighbours) {
  for (const int sign : {0, 0x80}) {
    for (int code = sign; code < sign + kLargestCode; ++code) {
      const float inner = e4m3_by_definition(code);
      const float outer = e4m3_by_definition(code + 1);
      const float tie = (inner + outer) / 2;
      EXPECT_EQ(float_to_e4m3(std::nextafter(inner, outer)), code);
      EXPECT_EQ(float_to_e4m3(std::nextafter(tie, inner)), code);
      EXPECT_EQ(float_to_e4m3(tie), code + code % 2);
      EXPECT_EQ(float_to_e4m3(std::nextafter(tie, outer)), code + 1);
      EXPECT_EQ(float_to_e4m3(std::nextafter(outer, inner)), code + 1);
    }
  }
}

TEST(E4m3, Saturates) {
  for (const float large : {449.0F, 464.0F, 480.0F, 1e30F, INFINITY}) {
    EXPECT_EQ(float_to_e4m3(large), kLargestCode);
    EXPECT_EQ(float_to_e4m3(-large), 0x80 + kLargestCode);
  }
}

TEST(GroupScale, KeepsEvery16BitScaleAndEveryZero) {
  for (int bits = 0; bits < 1 << 16; ++bits) {
    for (const float scale : {f16_to_float(bits), bf16_to_float(bits)}) {
      if (std::isnan(scale)) continue;
      const GroupScale group = GroupScale::of(scale, bits % 256);
      ASSERT_EQ(group.scale(), scale);
      ASSERT_EQ(group.zero(), bits % 256);
    }
  }
}

TEST(GroupScale, RoundsOtherScalesToNearest) {
  EXPECT_EQ(GroupScale::of(1 + 0x0.fp-16F, 255).scale(), 1);
  EXPECT_EQ(GroupScale::of(-1 - 0x1.1p-16F, 255).scale(), -1 - 0x1p-15F);
  EXPECT_EQ(GroupScale::of(2 - 0x1p-20F, 0).scale(), 2);
}

TEST(Levels, CountFromTheZero) {
  EXPECT_EQ(weight_of(QuantType::kInt8, 3, GroupScale::of(0.5F, 200)), -98.5F);
  EXPECT_EQ(weight_of(QuantType::kInt4, 3, GroupScale::of(2, 120)), -9);
  EXPECT_EQ(weight_of(QuantType::kFp8, 0xc4, GroupScale::of(2, 0)), -6);
}

TEST(Levels, AreExactInBoth16BitTypes) {
  for (const QuantType codes : {QuantType::kInt8, QuantType::kFp8, QuantType::kInt4}) {
    for (int code = 0; code < 1 << bits_of(codes); ++code) {
      for (int zero = 0; zero < 256; ++zero) {
        const float level = level_of(codes, code, zero);
        ASSERT_EQ(f16_to_float(float_to_f16(level)), level);
        ASSERT_EQ(bf16_to_float(float_to_bf16(level)), level);
      }
    }
  }
}

std::vector<float> floats_of(const Matrix& matrix) {
  std::vector<float> values(static_cast<size_t>(matrix.rows()) * matrix.columns());
  matrix.read_floats(values.data());
  return values;
}

TEST(Matrix, WidensSlicesOfTensorsThatLieEitherWay) {
  std::vector<uint16_t> bits;
  for (const float value : {1, 2, 3, 4, 5, 6}) bits.push_back(float_to_bf16(value));
  const TensorView tensor{DType::kBF16, reinterpret_cast<const std::byte*>(bits.data()), 2, 3, 3};
  EXPECT_EQ(floats_of(Matrix(tensor).slice_rows(1, 1)), (std::vector<float>{4, 5, 6}));
  EXPECT_EQ(floats_of(Matrix(tensor.transposed()).slice_rows(1, 2)),
            (std::vector<float>{2, 5, 3, 6}));
  EXPECT_FALSE(Matrix(tensor).format().quantized());
  EXPECT_FALSE(Matrix());
}

TEST(Matrix, SlicesOfSlicesOfCodesAreTheSameRows) {
  const Matrix whole = test::random_codes({9, 70, {QuantType::kInt4, 32}}, 1);
  const Matrix slice = whole.slice_rows(2, 6).slice_rows(3, 2);
  const std::vector<float> all = floats_of(whole);
  EXPECT_EQ(floats_of(slice), std::vector(all.begin() + 5 * 70, all.begin() + 7 * 70));
  EXPECT_EQ(slice.format(), whole.format());
  EXPECT_FALSE(slice.floats());
}

TEST(Matrix, GatheredRowsAndSlicedColumnsKeepTheirSubscales) {
  const Matrix whole = test::random_codes({9, 288, {QuantType::kQ4K, 256}}, 1);
  const std::vector<float> all = floats_of(whole);
  const std::vector<int32_t> rows = {7, 2, 3, 0};
  const Matrix gathered = whole.gather_rows(rows);
  EXPECT_EQ(gathered.format(), whole.format());
  const std::vector<float> some = floats_of(gathered.slice_rows(1, 3).slice_columns(250, 20));
  ASSERT_EQ(some.size(), 60);
  for (int index = 0; index < 60; ++index) {
    EXPECT_EQ(some[index], all[rows[1 + index / 20] * 288 + 250 + index % 20]);
  }
}

TEST(Matrix, StackedRowsKeepTheirCodesOnlyIfThoseAreAlike) {
  constexpr WeightFormat kGrouped{QuantType::kInt8, 512};
  constexpr WeightFormat kPerChannel{QuantType::kInt8, 512, /*per_channel=*/true};
  constexpr WeightFormat kSubscaled{QuantType::kQ4K, 256};
  auto codes = [seed = 0](WeightFormat format, std::vector<int32_t> order = {}) mutable {
    return test::random_codes({3, 288, format, std::move(order)}, ++seed);
  };
  const auto expect_stack = [](const Matrix& top, const Matrix& bottom, WeightFormat format) {
    const Matrix stack = stack_rows(top, bottom);
    EXPECT_EQ(stack.format(), format);
    std::vector<float> all = floats_of(top);
    std::ranges::copy(floats_of(bottom), std::back_inserter(all));
    for (const auto& [first, end] : {std::pair{0, 6}, {1, 3}, {2, 4}, {4, 6}}) {
      EXPECT_EQ(floats_of(stack.slice_rows(first, end - first)),
                std::vector(all.begin() + first * 288, all.begin() + end * 288));
    }
  };
  const std::vector<int32_t> order = test::random_order(288, 1);
  const std::vector<float> floats = floats_of(codes(kGrouped));
  expect_stack(codes(kSubscaled), codes(kSubscaled), kSubscaled);
  expect_stack(codes(kPerChannel), codes(kPerChannel), kPerChannel);
  expect_stack(codes(kPerChannel), codes(kGrouped), kGrouped);
  expect_stack(codes(kGrouped, order), codes(kGrouped, order), kGrouped);
  expect_stack(codes(kGrouped, order), codes(kGrouped), {});
  expect_stack(codes(kGrouped), codes(kSubscaled), {});
  expect_stack(codes(kGrouped), TensorView::of_floats(floats.data(), 3, 288), {});
}

TEST(Matrix, StackedRowsTakeTheLargerOfTheirInputScales) {
  const auto stacked = [](RowQuantizer top, RowQuantizer bottom) {
    const auto codes = [](RowQuantizer inputs) {
      return test::random_codes({1, 64, {QuantType::kInt8, 64}, {}, inputs}, 1);
    };
    return stack_rows(codes(top), codes(bottom)).declared_inputs();
  };
  constexpr RowQuantizer kDynamic{QuantType::kInt8};
  constexpr RowQuantizer kSmall{QuantType::kInt8, 1};
  constexpr RowQuantizer kLarge{QuantType::kInt8, 2};
  EXPECT_EQ(stacked(kSmall, kLarge), kLarge);
  EXPECT_EQ(stacked(kLarge, kDynamic), kDynamic);
  EXPECT_EQ(stacked(kLarge, {}), RowQuantizer{});
}

// Of a row of 32 columns, whose codes count up from `first_code` and start again after 16.
std::vector<float> weights_of(QuantType type, int first_code, GroupScale scale,
                              std::vector<uint8_t> subscales = {}) {
  std::vector<uint8_t> codes(32);
  for (int column = 0; column < 32; ++column) codes[column] = first_code + column % 16;
  std::vector<float> weights(32);
  dequantize({type, 32}, {codes.data(), &scale, subscales.data()}, 32, weights.data());
  return weights;
}

TEST(Dequantize, FollowsTheDefinitionOfEachKindOfScale) {
  constexpr float kLevels[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
  const GroupScale halves = GroupScale::of_halves(float_to_f16(0.5), float_to_f16(-3));
  const auto q5_k = weights_of(QuantType::kQ5K, 16, halves, {63, 5});
  const auto q6_k = weights_of(QuantType::kQ6K, 24, GroupScale::of(-0.25, 32), {0x80, 127});
  for (int column = 0; column < 32; ++column) {
    const int step = column % 16;
    for (const int exponent : {0, 1, 127, 250}) {
      EXPECT_EQ(weights_of(QuantType::kMxfp4, 0, GroupScale::of_e8m0(exponent))[column],
                std::ldexp(kLevels[step], exponent - 127));
    }
    EXPECT_EQ(q5_k[column], 0.5 * 63 * (16 + step) + 3 * 5);
    EXPECT_EQ(q6_k[column], -0.25 * (column < 16 ? -128 : 127) * (24 + step - 32));
  }
}

TEST(Matrix, WideningUndoesTheInputOrder) {
  constexpr WeightFormat kFormat{QuantType::kInt8, 32};
  const std::vector<int32_t> order = test::random_order(70, 1);
  const std::vector<float> stored = floats_of(test::random_codes({1, 70, kFormat}, 1));
  const std::vector<float> widened = floats_of(test::random_codes({1, 70, kFormat, order}, 1));
  ASSERT_FALSE(std::ranges::is_sorted(order));
  for (int column = 0; column < 70; ++column) EXPECT_EQ(widened[order[column]], stored[column]);
}

}  // namespace
}  // namespace warpfuse
