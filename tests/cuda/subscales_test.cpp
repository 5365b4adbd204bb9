// The scales that the GPU holds for a type with subscales. No GPU is needed.
#include "cuda/runtime/subscales.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "cuda/common/packed_matrix.h"
#include "quant/coded_rows.h"
#include "support/random_codes.h"

namespace warpfuse::cuda {
namespace {

// As the kernels make it, but for its own rounding.
float folded_weight(QuantType type, DType dtype, uint8_t code, GroupScale word, int column) {
  const auto widen = dtype == DType::kF16 ? f16_to_float : bf16_to_float;
  const float first = widen(word.word & 0xffff), second = widen(word.word >> 16);
  const float level =
      level_of(type, code, middle_code(type)) / level_divisor(type, dtype == DType::kF16);
  if (traits_of(type).scales == ScaleKind::kAffine) return level * first + second;
  return level * (column % 32 < 16 ? first : second);
}

TEST(Subscales, MoveAWeightByOneRoundingOfTheLargest) {
  using enum QuantType;
  constexpr int kRows = 3;
  for (const QuantType type : {kQ4K, kQ5K, kQ6K, kNvfp4}) {
    const int columns = 512 + traits_of(type).subgroup;
    const Matrix matrix = test::random_codes({kRows, columns, {type, 256}}, 1);
    std::vector<float> exact(kRows * columns);
    matrix.read_floats(exact.data());
    const float largest =
        std::abs(std::ranges::max(exact, {}, [](float x) { return std::abs(x); }));

    for (const auto& [dtype, rounding] :
         {std::pair{DType::kF16, 0x1p-11F}, {DType::kBF16, 0x1p-8F}}) {
      const WeightFormat format = folded_format(matrix.format());
      CodedBuffer folded(format, kRows, columns);
      read_folded_codes(matrix, dtype, folded.rows());
      for (int index = 0; index < kRows * columns; ++index) {
        const CodedRows row = folded.rows().from(index / columns, format, columns);
        const int column = index % columns;
        ASSERT_NEAR(folded_weight(type, dtype, row.codes[column], row.scales[column / 32], column),
                    exact[index], rounding * largest)
            << name_of(type) << " at " << index;
      }
    }
  }
}

}  // namespace
}  // namespace warpfuse::cuda
