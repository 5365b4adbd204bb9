#include "cuda/runtime/subscales.h"

#include <vector>

#include "cuda/common/packed_matrix.h"
#include "quant/coded_rows.h"

namespace warpfuse::cuda {

WeightFormat folded_format(WeightFormat format) {
  return traits_of(format.type).subgroup == 0 ? format : WeightFormat{format.type, kSmallestGroup};
}

void read_folded_codes(const Matrix& matrix, DType dtype, CodedRows to) {
  const WeightFormat format = matrix.format();
  const QuantTraits traits = traits_of(format.type);
  if (traits.subgroup == 0) return matrix.read_codes(to);

  const int columns = matrix.columns();
  const size_t rows = matrix.rows();
  std::vector<GroupScale> scales(rows * format.groups(columns));
  std::vector<uint8_t> subscales(rows * format.subscales(columns));
  const CodedRows stored{to.codes, scales.data(), subscales.data()};
  matrix.read_codes(stored);

  const auto narrow = dtype == DType::kF16 ? float_to_f16 : float_to_bf16;
  const float divisor = level_divisor(format.type, dtype == DType::kF16);
  const auto middle = static_cast<float>(middle_code(format.type));
  for (size_t index = 0; index < rows; ++index) {
    const CodedRows row = stored.from(index, format, columns);
    for (int first = 0; first < columns; first += kSmallestGroup) {
      const SubgroupScale own = scale_at(format, row, first);
      float second = 0;
      if (traits.scales == ScaleKind::kAffine) {
        second = middle * own.scale - own.minimum;
      } else if (first + traits.subgroup < columns) {
        second = scale_at(format, row, first + traits.subgroup).scale * divisor;
      }
      *to.scales++ = {narrow(own.scale * divisor) | uint32_t{narrow(second)} << 16};
    }
  }
}

}  // namespace warpfuse::cuda
