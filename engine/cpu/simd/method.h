// What the ways of multiplying share. A method has:
//
//   Span                            kSpan inputs of a tile's rows, in its own form
//   prepare(product, x, spans, row) fills one row of the spans that cover x
//   add_panel<kRows>(work, totals)  totals += the rows' products with a panel
#pragma once

#include "cpu/simd/tile.h"

namespace warpfuse::cpu {
namespace {

struct Totals {
  alignas(64) float rows[kTileRows][kPanelRows];
};

template <class Span>
struct PanelWork {
  PackedMatrix panel;
  const Span* spans;
  int rows;  // that count, of the tile's
};

// A run of inputs lies within one span and one group.
inline int run_length(WeightFormat format) {
  return format.quantized() ? std::min(format.group_size, kSpan) : kSpan;
}

// The GroupScales of a vector's outputs.
struct Scales {
  explicit Scales(const GroupScale* first) : words(load_as<Ints>(first)) {}

  Floats scale() const { return Floats(words & ~0xff); }
  Floats zero(QuantType type) const {
    return to_floats(words & 0xff) * traits_of(type).zero_unit();
  }

  Ints words;
};

}  // namespace
}  // namespace warpfuse::cpu
