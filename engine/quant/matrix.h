// A matrix as a checkpoint stores it: floating-point numbers, or codes in a published layout.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "core/tensor.h"
#include "quant/format.h"
#include "quant/row_quantizer.h"

namespace warpfuse {

// Converts one published layout. Any number of threads may read at once.
class StoredCodes {
 public:
  struct Header {
    int rows = 0;
    int columns = 0;
    WeightFormat format;
    // Where groups are scattered over the inputs, column j of what read() gives is input
    // input_order[j]. Otherwise it is empty.
    std::vector<int32_t> input_order;
    RowQuantizer declared_inputs;  // has the format's codes, if the checkpoint quantises them
  };

  explicit StoredCodes(Header header) : header_(std::move(header)) {}
  virtual ~StoredCodes() = default;

  const Header& header() const { return header_; }

  // Quickest for many rows at once. Throws ModelError for a code or a scale that is not finite.
  virtual void read(int first_row, int count, CodedRows to) const = 0;

  // Some columns of every row, or null if this layout cannot give those as codes.
  virtual std::shared_ptr<const StoredCodes> slice_columns(int /*first*/, int /*count*/) const {
    return nullptr;
  }

 protected:
  void mark_per_channel() { header_.format.per_channel = true; }

 private:
  Header header_;
};

// Makes a matrix's rows as they are read, so that the whole is never in memory. Any number of
// threads may read at once.
struct ComputedRows {
  int rows = 0;
  int columns = 0;
  DType dtype = DType::kF32;  // that what they are made from is stored in
  std::function<void(int first_row, int count, float* to)> read;
};

// A view of [outputs, inputs].
class Matrix {
 public:
  Matrix() = default;
  Matrix(const TensorView& floats);  // NOLINT(google-explicit-constructor): it is one
  explicit Matrix(std::shared_ptr<const StoredCodes> codes);
  explicit Matrix(ComputedRows computed);

  explicit operator bool() const { return floats_ || codes_ || computed_; }
  int rows() const { return rows_; }
  int columns() const;
  Matrix slice_rows(int first, int count) const;
  Matrix slice_columns(int first, int count) const;  // with the same codes, if the layout allows
  // Row i of the result is row rows[i] of this one, with the same codes if it has any.
  Matrix gather_rows(std::vector<int32_t> rows) const;

  // Whether both are views of the same rows of one tensor. No weights are compared.
  bool same_view(const Matrix& other) const;

  const TensorView& floats() const { return floats_; }  // empty for codes and computed rows
  DType dtype() const;                                  // only if format() is not quantised
  WeightFormat format() const;
  std::span<const int32_t> input_order() const;
  RowQuantizer declared_inputs() const;

  // Only if format() is quantised.
  void read_codes(CodedRows to) const;
  // Gives [row][input] of any kind of matrix, with the inputs in their own order.
  void read_floats(float* to) const;

 private:
  TensorView floats_;
  std::shared_ptr<const StoredCodes> codes_;
  std::shared_ptr<const ComputedRows> computed_;
  int first_row_ = 0;  // within either of those
  int rows_ = 0;
};

// The rows of `top`, and then those of `bottom`, which has as many columns. It keeps their codes if
// those share a format and an input order, and otherwise is in floating point.
Matrix stack_rows(const Matrix& top, const Matrix& bottom);

// For the inputs that two matrices share. The larger of two fixed scales clips the fewest.
RowQuantizer shared_quantizer(RowQuantizer first, RowQuantizer second);

}  // namespace warpfuse
