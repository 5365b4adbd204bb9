// Rows with one scale: a prompt's inputs, and weights per channel.
#include "quant/whole_rows.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "support/dequantized.h"
#include "support/random_codes.h"
#include "values.h"

namespace warpfuse {
namespace {

using enum QuantType;
using test::dequantized;
using test::view_of;
using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::IsNan;
using testing::Pointwise;

constexpr int kColumns = 600;  // two groups
constexpr RowQuantizer kWithOutliers{.type = kInt8, .keeps_outliers = true};
constexpr RowQuantizer kQuantizers[] = {{kFp8}, {kInt8}, {kFp8, 1}, {kInt8, 1}, kWithOutliers};

Values rounded(RowQuantizer quantizer, Values row) {
  round_inputs(quantizer, row);
  return row;
}

Encoding per_channel(QuantType codes) { return {{codes, kLargestGroup, true}}; }

TEST(RowQuantizer, TheLargestMagnitudeTakesTheTopLevelAndTiesGoToEven) {
  EXPECT_THAT(rounded({kInt8}, {-254, 1, 3, 100.9F}), ElementsAre(-254, 0, 4, 100));
  EXPECT_THAT(rounded({kFp8}, {-896, 34, 38, 0x1p-8F}), ElementsAre(-896, 32, 40, 0x1p-8F));
}

TEST(RowQuantizer, AFixedScaleIgnoresTheRowAndSaturates) {
  EXPECT_THAT(rounded({kInt8, 0.5F}, {1e30F, -1e30F, 0.8F}), ElementsAre(63.5F, -64, 1));
  EXPECT_THAT(rounded({kFp8, 0.5F}, {1e30F, -1e30F, 0.8F}), ElementsAre(224, -224, 0.8125F));
}

TEST(RowQuantizer, OutliersLeaveTheRestOfTheRowItsPrecision) {
  Values row = normal_values(kColumns);
  EXPECT_EQ(rounded(kWithOutliers, row), rounded({kInt8}, row));
  row[7] = 127;
  row[300] = -90;
  // The mean magnitude is below 1.25.
  const auto near_row = Pointwise(FloatNear(1.25F * kOutlierRatio / 127 / 2), row);
  EXPECT_THAT(rounded(kWithOutliers, row), near_row);
  EXPECT_THAT(rounded({kInt8}, row), testing::Not(near_row));
}

TEST(RowQuantizer, ALoneOutlierFitsTwoSignedBytes) {
  const float scale = kWithOutliers.scale(1000, 1e-3F);
  EXPECT_EQ(kWithOutliers.level(1000 / scale), 127 * 256);
  EXPECT_EQ(kWithOutliers.level(-1000 / scale), -127 * 256);
}

TEST(RowQuantizer, ZerosStayZerosAndTinyRowsFinite) {
  for (const RowQuantizer quantizer : kQuantizers) {
    EXPECT_THAT(rounded(quantizer, {0, -0.0F, 1e-44F}), Each(0));
  }
}

TEST(RowQuantizer, AnInputThatIsNotFiniteSpoilsItsRow) {
  for (const RowQuantizer quantizer : kQuantizers) {
    for (const float bad : {NAN, -NAN, INFINITY, -INFINITY}) {
      EXPECT_THAT(rounded(quantizer, {1, bad, 2}), Each(IsNan()));
    }
  }
}

TEST(PerChannel, ARowHasOneScaleAndItsWeightsRoundToTheNearestLevel) {
  Values values = normal_values(2 * kColumns);
  values[kColumns - 1] = -7;
  values[kColumns] = 28;
  for (const auto& [codes, top, zero] : {std::tuple{kInt8, 127.F, 128}, {kFp8, 448.F, 0}}) {
    std::vector<uint8_t> bytes(values.size());
    std::vector<GroupScale> scales(4);
    encode(view_of(values, kColumns), per_channel(codes), {bytes.data(), scales.data()});
    const GroupScale first = GroupScale::of(7 / top, zero);
    const GroupScale second = GroupScale::of(28 / top, zero);
    EXPECT_THAT(scales, ElementsAre(first, first, second, second));
    for (size_t index = 0; index < values.size(); ++index) {
      const GroupScale scale = index < kColumns ? first : second;
      const float step = codes == kInt8
                             ? scale.scale()
                             : std::max(std::abs(values[index]) / 8, scale.scale() / 512);
      ASSERT_NEAR(weight_of(codes, bytes[index], scale), values[index], 0.501F * step) << index;
    }
  }
}

TEST(PerChannel, ColumnsAreOrderedOrScaledFirst) {
  const Values values = normal_values(kColumns);
  Encoding ordered = per_channel(kInt8);
  ordered.input_order = test::random_order(kColumns, 1);
  Encoding scaled = per_channel(kInt8);
  Values by_order, by_scale;
  for (int column = 0; column < kColumns; ++column) {
    scaled.column_scales.push_back(column % 3 == 0 ? 4 : 1);
    by_order.push_back(values[ordered.input_order[column]]);
    by_scale.push_back(values[column] * scaled.column_scales[column]);
  }
  const auto plainly = [](const Values& row) {
    return dequantized(view_of(row, kColumns), per_channel(kInt8));
  };
  EXPECT_EQ(dequantized(view_of(values, kColumns), ordered), plainly(by_order));
  Values expected = plainly(by_scale);
  std::ranges::transform(expected, scaled.column_scales, expected.begin(), std::divides());
  EXPECT_EQ(dequantized(view_of(values, kColumns), scaled), expected);
}

TEST(PerChannel, AWeightThatIsNotFiniteSpoilsItsRowAlone) {
  for (const QuantType codes : {kInt8, kFp8}) {
    const Values values = {1, NAN, -INFINITY, 1, 0, 0};
    EXPECT_THAT(dequantized(view_of(values, 2), per_channel(codes)),
                ElementsAre(IsNan(), IsNan(), IsNan(), IsNan(), 0, 0));
  }
}

TEST(PerChannel, OnlyCodesThatAreStoredSoAreKept) {
  const Encoding channels = per_channel(kInt8);
  const Encoding groups{{kInt8, kLargestGroup}};
  EXPECT_TRUE(channels.keeps(test::random_codes({1, kColumns, channels.format}, 1)));
  EXPECT_TRUE(groups.keeps(test::random_codes({1, kColumns, channels.format}, 1)));
  EXPECT_FALSE(channels.keeps(test::random_codes({1, kColumns, groups.format}, 1)));
}

}  // namespace
}  // namespace warpfuse
