// A Linear's product: the choice of a method, the loop over tiles, and the fused epilogues.
#pragma once

#include "cpu/simd/activation.h"
#include "cpu/simd/block_method.h"
#include "cpu/simd/float_method.h"
#include "cpu/simd/pair_method.h"
#include "cpu/simd/quad_method.h"

namespace warpfuse::cpu {
namespace {

// Calls visit.operator()<Method>(). The rows play no part in the choice.
template <class Visitor>
inline void with_method(const Product& product, const Visitor& visit) {
  const PackedMatrix& matrix = product.matrix;
  if (has_blocks(matrix.format.type)) {
    if (product.exact) return visit.template operator()<FloatMethod<DequantizedWeights>>();
    return visit.template operator()<BlockMethod>();
  }
  with_quant_type(matrix.format.type, [&]<QuantType kType>() {
    constexpr CodeKind kKind = traits_of(kType).kind;
    if constexpr (kKind == CodeKind::kNone) {
      with_element_type(matrix.dtype, [&]<class Element>() {
        visit.template operator()<FloatMethod<FloatWeights<Element>>>();
      });
    } else if constexpr (kKind == CodeKind::kE4m3) {
      visit.template operator()<FloatMethod<Fp8Weights>>();
    } else if constexpr (!has_blocks(kType)) {
      if (product.quantizer.type == QuantType::kInt8) {
        if constexpr (!std::is_void_v<Quads>) {
          if (matrix.columns <= kMaxQuadColumns)
            return visit.template operator()<QuadMethod<Quads>>();
        }
      } else if (product.exact) {
        return visit.template operator()<FloatMethod<IntegerWeights<kType>>>();
      }
      visit.template operator()<PairMethod<kType>>();
    }
  });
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

inline void run_epilogue(const Product& product, int panel, Range rows, const Totals& totals) {
  const Epilogue epilogue = product.epilogue;
  const Activation activation = product.activation;
  const float limit = product.swiglu_limit;
  const int outputs = epilogue == Epilogue::kActivateGated ? kPanelRows / 2 : kPanelRows;
  const Rows results = product.y.from(rows.begin, panel * outputs);
  const float* bias = product.bias + ptrdiff_t{panel} * kPanelRows;
  for (int row = 0; row < rows.end - rows.begin; ++row) {
    const auto y = [&](int output) {
      return load(totals.rows[row] + output) + load(bias + output);
    };
    const auto aux = [&](int output) {
      return load(product.aux.from(rows.begin, panel * outputs)[row] + output);
    };
    const auto result = [&](int output) {
      switch (epilogue) {
        case Epilogue::kStore:
        case Epilogue::kStoreOperand:
        case Epilogue::kAppendToCache:
          return y(output);
        case Epilogue::kAddResidual:
          return y(output) + aux(output);
        case Epilogue::kActivate:
          return activate(activation, y(output));
        case Epilogue::kActivateGated:
          if (limit > 0) return clamped_swiglu(limit, y(output), y(outputs + output));
          return activate(activation, y(output)) * y(outputs + output);
        case Epilogue::kActivateTimes:
          return activate(activation, y(output)) * aux(output);
      }
      __builtin_unreachable();
    };
    for (int output = 0; output < outputs; output += kLanes)
      store(result(output), results[row] + output);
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
          Method::template add_panel<kRows>({product.matrix.slice_panels(panel, 1), spans, rows},
                                            totals);
          run_epilogue(product, panel, {first, first + rows}, totals);
        }
      });
    }
  });
}

}  // namespace
}  // namespace warpfuse::cpu
