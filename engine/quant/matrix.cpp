#include "quant/matrix.h"

#include <algorithm>
#include <cstring>

#include "quant/coded_rows.h"

namespace warpfuse {
namespace {

// Follows the tensor's memory, which is much quicker for one that is transposed.
template <class Element, class Widen>
void widen_all(const TensorView& tensor, float* to, Widen widen) {
  const auto widen_line = [&](const std::byte* from, int64_t count, float* first, int64_t step) {
    for (int64_t index = 0; index < count; ++index) {
      Element element;
      std::memcpy(&element, from + index * sizeof element, sizeof element);
      first[index * step] = widen(element);
    }
  };
  if (tensor.column_stride == 1) {
    for (int64_t row = 0; row < tensor.rows; ++row) {
      widen_line(tensor.address(row, 0), tensor.columns, to + row * tensor.columns, 1);
    }
  } else {
    for (int64_t column = 0; column < tensor.columns; ++column) {
      widen_line(tensor.address(0, column), tensor.rows, to + column, tensor.columns);
    }
  }
}

void widen_all(const TensorView& tensor, float* to) {
  switch (tensor.dtype) {
    case DType::kF32:
      return widen_all<float>(tensor, to, [](float x) { return x; });
    case DType::kF16:
      return widen_all<uint16_t>(tensor, to, f16_to_float);
    case DType::kBF16:
      return widen_all<uint16_t>(tensor, to,
                                 [](uint32_t bits) { return bits_as<float>(bits << 16); });
  }
}

// Calls `visit(source, done)` for each run of consecutive rows, after `done` rows of earlier runs.
template <class Visitor>
void for_each_run(const Matrix& source, std::span<const int32_t> rows, Visitor visit) {
  for (size_t first = 0, end = 0; first < rows.size(); first = end) {
    while (++end < rows.size() && rows[end] == rows[end - 1] + 1) {
    }
    visit(source.slice_rows(rows[first], static_cast<int>(end - first)), first);
  }
}

class GatheredCodes final : public StoredCodes {
 public:
  GatheredCodes(Header header, Matrix source, std::vector<int32_t> rows)
      : StoredCodes(std::move(header)), source_(std::move(source)), rows_(std::move(rows)) {}

  void read(int first_row, int count, CodedRows to) const override {
    for_each_run(source_, std::span(rows_).subspan(first_row, count),
                 [&](const Matrix& run, size_t done) {
                   run.read_codes(to.from(done, header().format, header().columns));
                 });
  }

 private:
  Matrix source_;
  std::vector<int32_t> rows_;
};

// Calls `visit(source, done)` for the share that each of two stacked matrices has in some rows.
template <class Visitor>
void for_each_share(const Matrix& top, const Matrix& bottom, int first, int count, Visitor visit) {
  const int in_top = std::clamp(top.rows() - first, 0, count);
  if (in_top > 0) visit(top.slice_rows(first, in_top), size_t{0});
  if (in_top == count) return;
  visit(bottom.slice_rows(first + in_top - top.rows(), count - in_top),
        static_cast<size_t>(in_top));
}

class StackedCodes final : public StoredCodes {
 public:
  StackedCodes(const Matrix& top, const Matrix& bottom, WeightFormat format)
      : StoredCodes(
            {.rows = top.rows() + bottom.rows(),
             .columns = top.columns(),
             .format = format,
             .input_order = {top.input_order().begin(), top.input_order().end()},
             .declared_inputs = shared_quantizer(top.declared_inputs(), bottom.declared_inputs())}),
        top_(top),
        bottom_(bottom) {}

  void read(int first_row, int count, CodedRows to) const override {
    for_each_share(top_, bottom_, first_row, count, [&](const Matrix& share, size_t done) {
      share.read_codes(to.from(done, header().format, header().columns));
    });
  }

 private:
  Matrix top_, bottom_;
};

// Codes have no type of their own, so they take that of the other matrix.
DType shared_dtype(const Matrix& first, const Matrix& second) {
  if (first.format().quantized()) return second.dtype();
  return second.format().quantized() || first.dtype() == second.dtype() ? first.dtype()
                                                                        : DType::kF32;
}

}  // namespace

Matrix::Matrix(const TensorView& floats) : floats_(floats), rows_(static_cast<int>(floats.rows)) {}

Matrix::Matrix(std::shared_ptr<const StoredCodes> codes)
    : codes_(std::move(codes)), rows_(codes_->header().rows) {}

Matrix::Matrix(ComputedRows computed)
    : computed_(std::make_shared<const ComputedRows>(std::move(computed))),
      rows_(computed_->rows) {}

int Matrix::columns() const {
  if (computed_) return computed_->columns;
  return codes_ ? codes_->header().columns : static_cast<int>(floats_.columns);
}

Matrix Matrix::slice_rows(int first, int count) const {
  if (!codes_ && !computed_) return floats_.slice_rows(first, count);
  Matrix slice = *this;
  slice.first_row_ += first;
  slice.rows_ = count;
  return slice;
}

Matrix Matrix::slice_columns(int first, int count) const {
  if (floats_) return floats_.slice_columns(first, count);
  if (const auto slice = codes_ ? codes_->slice_columns(first, count) : nullptr) {
    return Matrix(slice).slice_rows(first_row_, rows_);
  }
  auto read = [source = *this, first, count](int first_row, int rows, float* to) {
    std::vector<float> whole(source.columns());
    for (int row = first_row; row < first_row + rows; ++row) {
      source.slice_rows(row, 1).read_floats(whole.data());
      to = std::copy_n(whole.begin() + first, count, to);
    }
  };
  return Matrix(ComputedRows{rows_, count, dtype(), std::move(read)});
}

Matrix Matrix::gather_rows(std::vector<int32_t> rows) const {
  const auto size = static_cast<int>(rows.size());
  if (codes_) {
    StoredCodes::Header header = codes_->header();
    header.rows = size;
    return Matrix(std::make_shared<GatheredCodes>(std::move(header), *this, std::move(rows)));
  }
  auto read = [source = *this, rows = std::move(rows)](int first_row, int count, float* to) {
    for_each_run(
        source, std::span(rows).subspan(first_row, count),
        [&](const Matrix& run, size_t done) { run.read_floats(to + done * run.columns()); });
  };
  return Matrix(ComputedRows{size, columns(), dtype(), std::move(read)});
}

bool Matrix::same_view(const Matrix& other) const {
  return floats_.data == other.floats_.data && codes_ == other.codes_ &&
         computed_ == other.computed_ && first_row_ == other.first_row_ && rows_ == other.rows_;
}

DType Matrix::dtype() const { return computed_ ? computed_->dtype : floats_.dtype; }

WeightFormat Matrix::format() const { return codes_ ? codes_->header().format : WeightFormat{}; }

std::span<const int32_t> Matrix::input_order() const {
  if (!codes_) return {};
  return codes_->header().input_order;
}

RowQuantizer Matrix::declared_inputs() const {
  return codes_ ? codes_->header().declared_inputs : RowQuantizer{};
}

void Matrix::read_codes(CodedRows to) const { codes_->read(first_row_, rows_, to); }

void Matrix::read_floats(float* to) const {
  if (computed_) return computed_->read(first_row_, rows_, to);
  if (!codes_) return widen_all(floats_, to);
  const auto& [all_rows, columns, format, order, inputs] = codes_->header();
  CodedBuffer coded(format, rows_, columns);
  read_codes(coded.rows());
  std::vector<float> sorted(order.size());
  for (int row = 0; row < rows_; ++row, to += columns) {
    dequantize(format, coded.rows().from(row, format, columns), columns,
               order.empty() ? to : sorted.data());
    for (size_t column = 0; column < order.size(); ++column) to[order[column]] = sorted[column];
  }
}

Matrix stack_rows(const Matrix& top, const Matrix& bottom) {
  WeightFormat format = top.format();
  format.per_channel &= bottom.format().per_channel;
  if (format.quantized() && format.includes(bottom.format()) &&
      std::ranges::equal(top.input_order(), bottom.input_order())) {
    return Matrix(std::make_shared<StackedCodes>(top, bottom, format));
  }
  auto read = [top, bottom](int first_row, int count, float* to) {
    for_each_share(top, bottom, first_row, count, [&](const Matrix& share, size_t done) {
      share.read_floats(to + done * share.columns());
    });
  };
  return Matrix(ComputedRows{top.rows() + bottom.rows(), top.columns(), shared_dtype(top, bottom),
                             std::move(read)});
}

RowQuantizer shared_quantizer(RowQuantizer first, RowQuantizer second) {
  if (first.type != second.type) return {};
  const bool fixed = first.fixed_scale > 0 && second.fixed_scale > 0;
  return {first.type, fixed ? std::max(first.fixed_scale, second.fixed_scale) : 0};
}

}  // namespace warpfuse
