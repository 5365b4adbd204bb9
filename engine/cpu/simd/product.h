// A Linear's product: the choice of a method, the loop over tiles, and the fused epilogues.
#pragma once

#include "cpu/simd/activation.h"
#include "cpu/simd/float_method.h"
#include "cpu/simd/pair_method.h"
#include "cpu/simd/quad_method.h"

namespace warpfuse::cpu {
namespace {

// Calls visit.operator()<Method>(). The rows play no part in the choice.
template <class Visitor>
inline void with_method(const Product& product, const Visitor& visit) {
  const PackedMatrix& matrix = product.matrix;
  const Codes codes = matrix.format.codes;
  if (codes == Codes::kNone) {
    return with_element_type(matrix.dtype, [&]<class Element>() {
      visit.template operator()<FloatMethod<FloatWeights<Element>>>();
    });
  }
  if (codes == Codes::kFp8) return visit.template operator()<FloatMethod<Fp8Weights>>();
  if (product.quantizer.codes == Codes::kInt8) {
    if constexpr (!std::is_void_v<Quads>) {
      if (matrix.columns <= kMaxQuadColumns) return visit.template operator()<QuadMethod<Quads>>();
    }
  } else if (product.exact) {
    return visit.template operator()<FloatMethod<IntegerWeights>>();
  }
  if (codes == Codes::kInt8) return visit.template operator()<PairMethod<Codes::kInt8>>();
  visit.template operator()<PairMethod<Codes::kInt4>>();
}

// The operands are [tile][span].
template <class Span>
inline Span* spans_of_row(const Product& product, size_t row) {
  static_assert(sizeof(Span) * (kMaxTileRows / kTileRows) <= operand_bytes(1, 1));
  return reinterpret_cast<Span*>(product.operands) +
         row / kTileRows * ceil_div(product.matrix.columns, kSpan);
}

inline void prepare(const Product& product, int row, const float* x) {
  with_method(product, [&]<class Method>() {
    using Span = typename Method::Span;
    const int place = row % kTileRows;
    int end = place + 1;
    // Stale bytes in a tile's spare rows could read as subnormal floats, which some cores take long
    // over.
    if (std::is_same_v<Span, FloatSpan> && row == product.rows - 1) {
      with_tile_rows(end, [&]<int kRows>() { end = kRows; });
    }
    for (int each = place; each < end; ++each) {
      Method::prepare(product, x, spans_of_row<Span>(product, row), each);
    }
  });
}

inline void finish(const Product& product, int panel, Range rows, const Totals& totals) {
  const Finish kind = product.finish;
  const Activation activation = product.activation;
  const int outputs = kind == Finish::kGate ? kPanelRows / 2 : kPanelRows;
  const Rows y = product.y.from(rows.begin, panel * outputs);
  const float* bias = product.bias + ptrdiff_t{panel} * kPanelRows;
  for (int row = 0; row < rows.end - rows.begin; ++row) {
    const float* total = totals.rows[row];
    for (int output = 0; output < outputs; output += kLanes) {
      Floats values = load(total + output) + load(bias + output);
      if (kind == Finish::kAdd) values += load(y[row] + output);
      if (kind == Finish::kActivate || kind == Finish::kGate) values = activate(activation, values);
      if (kind == Finish::kGate)
        values *= load(total + outputs + output) + load(bias + outputs + output);
      store(values, y[row] + output);
    }
  }
}

// A tile's inputs stay in the nearest cache while the panels pass, and the panels stay in the next.
inline void multiply(const Product& product, Range panels) {
  with_method(product, [&]<class Method>() {
    using Span = typename Method::Span;
    for (int first = 0; first < product.rows; first += kTileRows) {
      const int rows = std::min(kTileRows, product.rows - first);
      const Span* spans = spans_of_row<Span>(product, first);
      with_tile_rows(rows, [&]<int kRows>() {
        for (int panel = panels.begin; panel < panels.end; ++panel) {
          Totals totals;
          for (int row = 0; row < kRows; ++row) {
            for (int output = 0; output < kPanelRows; output += kLanes) {
              store(Floats{}, &totals.rows[row][output]);
            }
          }
          Method::template add_panel<kRows>({product.matrix, panel, spans, rows}, totals);
          finish(product, panel, {first, first + rows}, totals);
        }
      });
    }
  });
}

}  // namespace
}  // namespace warpfuse::cpu
