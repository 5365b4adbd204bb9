// Every 16-bit value, and every boundary between two of them.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/dtype.h"
#include "core/tensor.h"

namespace warpfuse {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr uint16_t kSign = 0x8000;

struct Format {
  DType dtype;
  int fraction_bits;
  float (*widen)(uint16_t);
  uint16_t (*narrow)(float);

  int infinity() const { return 0x7fff >> fraction_bits << fraction_bits; }

  // By IEEE 754's formula, which for infinity's bits gives the first power of two out of range.
  double magnitude(int bits) const {
    const int bias = infinity() >> fraction_bits >> 1;
    const int exponent = bits >> fraction_bits;
    const double fraction = std::ldexp(bits % (1 << fraction_bits), -fraction_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }
};

std::ostream& operator<<(std::ostream& stream, const Format& format) {
  return stream << name_of(format.dtype);
}

class Conversion : public testing::TestWithParam<Format> {};

TEST_P(Conversion, EveryFiniteValueWidensExactlyAndComesBack) {
  const Format& format = GetParam();
  for (int bits = 0; bits < format.infinity(); ++bits) {
    for (const int sign : {0, int{kSign}}) {
      const float value = format.widen(bits | sign);
      ASSERT_EQ(std::abs(value), format.magnitude(bits)) << bits;
      ASSERT_EQ(std::signbit(value), sign != 0) << bits;
      ASSERT_EQ(format.narrow(value), bits | sign);
    }
  }
}

TEST_P(Conversion, NarrowingRoundsToNearestAndTiesToEven) {
  const Format& format = GetParam();
  for (int below = 0; below < format.infinity(); ++below) {
    const auto middle =
        static_cast<float>((format.magnitude(below) + format.magnitude(below + 1)) / 2);
    ASSERT_EQ(format.narrow(std::nextafter(middle, 0.0F)), below);
    ASSERT_EQ(format.narrow(middle), below + below % 2);
    ASSERT_EQ(format.narrow(-middle), kSign | (below + below % 2));
    ASSERT_EQ(format.narrow(std::nextafter(middle, kInfinity)), below + 1);
  }
}

TEST_P(Conversion, InfinityAndNanStayWhatTheyAre) {
  const Format& format = GetParam();
  EXPECT_EQ(format.widen(format.infinity()), kInfinity);
  EXPECT_EQ(format.widen(kSign | format.infinity()), -kInfinity);
  EXPECT_EQ(format.narrow(-kInfinity), kSign | format.infinity());
  EXPECT_EQ(format.narrow(std::numeric_limits<float>::max()), format.infinity());
  for (int bits = format.infinity() + 1; bits < kSign; ++bits) {
    ASSERT_TRUE(std::isnan(format.widen(bits))) << bits;
  }
  for (const uint32_t bits : {0x7f800001U, 0x7fc00000U, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(format.widen(format.narrow(std::bit_cast<float>(bits))))) << bits;
  }
}

TEST_P(Conversion, ViewsReadUnalignedElementsThroughSlicesAndTransposes) {
  const Format& format = GetParam();
  alignas(2) std::byte bytes[1 + 12 * sizeof(uint16_t)] = {};
  for (size_t index = 0; index < 12; ++index) {
    const uint16_t bits = format.narrow(static_cast<float>(index));
    std::memcpy(bytes + 1 + index * sizeof bits, &bits, sizeof bits);
  }
  const TensorView view{format.dtype, bytes + 1, 3, 4, 4};
  EXPECT_EQ(view.at(2, 3), 11);
  EXPECT_EQ(view.transposed().at(1, 2), 9);
  EXPECT_EQ(view.slice_rows(1, 2).slice_columns(2, 2).at(1, 0), 10);
  EXPECT_EQ(view.transposed().slice_rows(3, 1).at(0, 1), 7);
}

INSTANTIATE_TEST_SUITE_P(, Conversion,
                         testing::Values(Format{DType::kF16, 10, f16_to_float, float_to_f16},
                                         Format{DType::kBF16, 7, bf16_to_float, float_to_bf16}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warpfuse
