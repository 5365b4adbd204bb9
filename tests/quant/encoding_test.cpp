// What any good quantiser does. None of this depends on how ours fits a grid.
#include "quant/encoding.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <ostream>
#include <random>
#include <span>

#include "support/dequantized.h"
#include "support/random_codes.h"
#include "values.h"

namespace warpfuse {

std::ostream& operator<<(std::ostream& stream, WeightFormat format) {
  return stream << name_of(format.type) << "g" << format.group_size;
}

namespace {

using test::dequantized;
using test::view_of;

double squared_error(std::span<const float> actual, std::span<const float> expected) {
  double sum = 0;
  for (size_t index = 0; index < actual.size(); ++index)
    sum += std::pow(actual[index] - expected[index], 2);
  return sum;
}

class Quantizer : public testing::TestWithParam<WeightFormat> {
 protected:
  // As one row.
  static Values round_trip(const Values& values, Encoding encoding = {}) {
    encoding.format = GetParam();
    return dequantized(view_of(values, static_cast<int>(values.size())), encoding);
  }

  // The distance between levels near `value`, on the plain grid that spans a group and zero.
  static float plain_step(std::span<const float> group, float value) {
    const float lowest = std::min(std::ranges::min(group), 0.0F);
    const float highest = std::max(std::ranges::max(group), 0.0F);
    if (GetParam().type == QuantType::kFp8) {
      return std::max(std::abs(value) / 8, std::max(highest, -lowest) / kLargestE4m3 / 512);
    }
    return (highest - lowest) / (GetParam().type == QuantType::kInt4 ? 15 : 255);
  }

  // A fitted INT4 grid may give up the extremes for the sake of the rest. Others round, with a
  // little to spare for the rounding of the scale.
  static void expect_near_grid(const Values& values) {
    const float steps = GetParam().type == QuantType::kInt4 ? 1.5F : 0.65F;
    const Values rounded = round_trip(values);
    const size_t size = GetParam().group_size;
    for (size_t index = 0; index < values.size(); ++index) {
      const size_t first = index / size * size;
      const auto group = std::span(values).subspan(first, std::min(size, values.size() - first));
      ASSERT_NEAR(rounded[index], values[index], steps * plain_step(group, values[index])) << index;
    }
  }
};

TEST_P(Quantizer, EveryValueStaysNearAtAnyMagnitude) {
  for (const float magnitude : {1e-20F, 1e-7F, 1.0F, 6e4F, 1e20F}) {
    Values values = normal_values(4096);
    for (float& value : values) value *= magnitude;
    expect_near_grid(values);
  }
}

TEST_P(Quantizer, MeanErrorIsThatOfRoundingOrLess) {
  const Values values = normal_values(1 << 15);
  const size_t size = GetParam().group_size;
  double plain = 0;
  for (size_t index = 0; index < values.size(); ++index) {
    const float step =
        plain_step(std::span(values).subspan(index / size * size, size), values[index]);
    plain += step * step / 12;
  }
  EXPECT_LT(squared_error(round_trip(values), values), 1.03 * plain);
}

TEST_P(Quantizer, GroupsThatAreConstantOrOfOneSignStayNear) {
  for (const float sign : {1.0F, -1.0F}) {
    expect_near_grid(Values(200, 0.37F * sign));
    Values values = normal_values(200);
    for (float& value : values) value = sign * (8 + value);
    expect_near_grid(values);
  }
}

TEST_P(Quantizer, ZerosStayAndVanishingGroupsStayFinite) {
  EXPECT_EQ(round_trip(Values(200)), Values(200));
  for (const float tiny : {1e-45F, 1e-38F, -1e-35F, 1e-30F}) {
    Values values(200, tiny);
    values[7] = 0;
    for (const float value : round_trip(values)) ASSERT_NEAR(value, 0, 2 * std::abs(tiny));
  }
}

TEST_P(Quantizer, ShortLastGroupHasItsOwnScale) {
  const int size = GetParam().group_size;
  for (const int rest : {1, 7, size - 1}) {
    Values values = normal_values(size + rest);
    for (int index = 0; index < size; ++index) values[index] *= 1000;
    expect_near_grid(values);
  }
}

TEST_P(Quantizer, RowsAreIndependent) {
  const Values values = normal_values(3 * 150);
  const Values all = dequantized(view_of(values, 150), {GetParam()});
  EXPECT_EQ(Values(all.begin() + 300, all.end()), round_trip({values.begin() + 300, values.end()}));
}

TEST_P(Quantizer, NonFiniteValueSpoilsItsGroupAndNoOther) {
  const int size = GetParam().group_size;
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    Values values = normal_values(3 * size);
    values[size + 5] = bad;
    const Values rounded = round_trip(values);
    for (int index = 0; index < 3 * size; ++index) {
      ASSERT_EQ(std::isfinite(rounded[index]), index / size != 1) << bad << ", column " << index;
    }
  }
}

TEST_P(Quantizer, ColumnScalesMultiplyBeforeRounding) {
  const Values values = normal_values(150);
  Values scales(150, 1);
  Values scaled = values;
  scaled[140] *= scales[140] = 4;
  Values expected = round_trip(scaled);
  expected[140] /= 4;
  EXPECT_EQ(round_trip(values, {.column_scales = scales}), expected);
}

TEST_P(Quantizer, ImportantColumnsGetSmallerErrors) {
  if (GetParam().type == QuantType::kFp8) GTEST_SKIP() << "FP8's grid is not fitted";
  const Values values = normal_values(1 << 14);
  Values importance(values.size(), 1);
  for (size_t index = 0; index < values.size(); index += 32) importance[index] = 1000;
  const auto error_of = [&](const Values& rounded) {
    double sum = 0;
    for (size_t index = 0; index < values.size(); index += 32)
      sum += std::pow(rounded[index] - values[index], 2);
    return sum;
  };
  EXPECT_LT(error_of(round_trip(values, {.importance = importance})),
            0.8 * error_of(round_trip(values)));
}

TEST_P(Quantizer, StoredCodesAreKeptOnlyInTheirOwnFormatAndOrder) {
  const auto floats_of = [](const Matrix& matrix) {
    Values values(matrix.columns());
    matrix.read_floats(values.data());
    return values;
  };
  const Matrix same = test::random_codes({1, 300, GetParam()}, 1);
  EXPECT_EQ(dequantized(same, {GetParam()}), floats_of(same));
  for (const Matrix& other :
       {test::random_codes({1, 300, {GetParam().type, 256}}, 1),
        test::random_codes({1, 300, GetParam(), test::random_order(300, 1)}, 1)}) {
    EXPECT_EQ(dequantized(other, {GetParam()}), round_trip(floats_of(other)));
  }
}

constexpr WeightFormat kFormats[] = {{QuantType::kInt8, 32},
                                     {QuantType::kInt8, 128},
                                     {QuantType::kFp8, 64},
                                     {QuantType::kInt4, 32},
                                     {QuantType::kInt4, 128}};
INSTANTIATE_TEST_SUITE_P(, Quantizer, testing::ValuesIn(kFormats),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfuse
