#include "ops/weights.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "core/error.h"
#include "quant/whole_rows.h"

namespace warpfuse::ops {
namespace {

using cpu::kPanelRows;

// Calls visit(row), with a panel's rows in each task.
template <class Visitor>
void for_each_row(const Cpu& cpu, int rows, const Visitor& visit) {
  cpu.pool.parallel_for(ceil_div(rows, kPanelRows), [&](int task) {
    for (int row = task * kPanelRows; row < std::min((task + 1) * kPanelRows, rows); ++row) {
      visit(row);
    }
  });
}

std::vector<float> row_of(const Matrix& values, int row) {
  std::vector<float> floats(values.columns());
  values.slice_rows(row, 1).read_floats(floats.data());
  return floats;
}

// The largest magnitude of each row, all of them finite.
std::vector<float> absmax_of_rows(const Cpu& cpu, const Matrix& values) {
  std::vector<float> absmax(values.rows());
  for_each_row(cpu, values.rows(),
               [&](int row) { absmax[row] = largest_magnitude(row_of(values, row)); });
  const auto bad = std::ranges::find_if(absmax, [](float each) { return !std::isfinite(each); });
  if (bad != absmax.end()) {
    fail<std::invalid_argument>("row ", bad - absmax.begin(), " of w holds an infinity or a NaN");
  }
  return absmax;
}

// Rounds each row to the nearest levels of a symmetric range.
class SymmetricCodes final : public StoredCodes {
 public:
  SymmetricCodes(const Matrix& values, WeightFormat format, std::vector<float> absmax)
      : StoredCodes({values.rows(), values.columns(), format}),
        values_(values),
        absmax_(std::move(absmax)) {}

  void read(int first_row, int count, CodedRows to) const override {
    const WeightFormat format = header().format;
    for (int row = first_row; row < first_row + count; ++row, to.codes += values_.columns()) {
      const GroupScale scale =
          quantize_weights(format.type, row_of(values_, row), absmax_[row], to.codes);
      to.scales = std::fill_n(to.scales, format.groups(values_.columns()), scale);
    }
  }

 private:
  Matrix values_;
  std::vector<float> absmax_;
};

class GivenCodes final : public StoredCodes {
 public:
  GivenCodes(const Header& header, CodedRows rows) : StoredCodes(header), rows_(rows) {}

  void read(int first_row, int count, CodedRows to) const override {
    const CodedRows first = rows_.from(first_row, header().format, header().columns);
    const CodedRows end = first.from(count, header().format, header().columns);
    std::copy(first.codes, end.codes, to.codes);
    std::copy(first.scales, end.scales, to.scales);
  }

 private:
  CodedRows rows_;
};

}  // namespace

Weights::Weights(const Cpu& cpu, const Matrix& source, DType dtype, WeightFormat format)
    : matrix_{.dtype = dtype, .rows = source.rows(), .columns = source.columns(), .format = format},
      memory_(matrix_.bytes()) {
  matrix_.data = memory_.data();
  cpu.pool.parallel_for(matrix_.panels(), [&](int panel) { matrix_.fill_panel(panel, source); });
}

Weights Weights::plain(const Cpu& cpu, const TensorView& values, DType dtype) {
  const float largest = std::ranges::max(absmax_of_rows(cpu, values));
  if (dtype == DType::kF16 && std::isinf(f16_to_float(float_to_f16(largest)))) {
    fail<std::invalid_argument>("w reaches ", largest, ", which overflows fp16; use \"bf16\"");
  }
  return {cpu, values, dtype};
}

Weights Weights::quantized(const Cpu& cpu, const TensorView& values, Quantization how) {
  std::vector<float> absmax = absmax_of_rows(cpu, values);
  if (how.granularity == Granularity::kGroup) {
    return {cpu, values, DType::kF32, {how.type, how.group_size}};
  }
  if (how.granularity == Granularity::kTensor) std::ranges::fill(absmax, std::ranges::max(absmax));
  const WeightFormat format{how.type, kLargestGroup};
  const Matrix codes(std::make_shared<SymmetricCodes>(values, format, std::move(absmax)));
  return {cpu, codes, DType::kF32, format};
}

Weights Weights::from_codes(const Cpu& cpu, const StoredCodes::Header& header, CodedRows codes) {
  return {cpu, Matrix(std::make_shared<GivenCodes>(header, codes)), DType::kF32, header.format};
}

void Weights::read_rows(const Cpu& cpu, std::span<const int64_t> rows, float* to) const {
  const size_t columns = matrix_.columns;
  for_each_row(cpu, static_cast<int>(rows.size()), [&](int index) {
    matrix_.read_row(static_cast<int>(rows[index]), to + index * columns);
  });
}

void Weights::read_codes(const Cpu& cpu, CodedRows to) const {
  for_each_row(cpu, matrix_.rows, [&](int row) {
    matrix_.read_codes(row, to.from(row, matrix_.format, matrix_.columns));
  });
}

}  // namespace warpfuse::ops
