// The sums that stay in registers: some rows of x by some outputs of a panel.
#pragma once

#include "cpu/simd/vectors.h"

namespace warpfuse::cpu {
namespace {

// The other registers hold weights and an input.
constexpr int kTileSums = kRegisters * 3 / 4;
constexpr int kTileRows = kTileSums / 2;
static_assert(kMaxTileRows % kTileRows == 0);

// How far ahead of its sums a tile asks for its weights.
constexpr int kPrefetchBytes = 4096;

template <class Element>
inline void prefetch_after(const Element* column) {
  constexpr int kLineBytes = 64;
  const char* ahead = reinterpret_cast<const char*>(column) + kPrefetchBytes;
  WARPFUSE_UNROLL
  for (size_t byte = 0; byte < kPanelRows * sizeof(Element); byte += kLineBytes) {
    __builtin_prefetch(ahead + byte);
  }
}

// Few rows take more outputs at once, to keep enough sums in flight.
template <class Sum, int kRowCount>
struct Tile {
  static constexpr int kRows = kRowCount;
  static constexpr int kVectors =
      std::min<int>(kPanelRows / kLanes, std::bit_floor(unsigned{kTileSums / kRows}));
  static constexpr int kOutputs = kVectors * kLanes;

  Sum sums[kRows][kVectors];
};

// Calls visit(row, vector) for each sum of a tile.
template <class AnyTile, class Visitor>
[[gnu::always_inline]] inline void for_each_sum(const Visitor& visit) {
  WARPFUSE_UNROLL
  for (int row = 0; row < AnyTile::kRows; ++row) {
    WARPFUSE_UNROLL
    for (int vector = 0; vector < AnyTile::kVectors; ++vector) visit(row, vector);
  }
}

// Calls visit.operator()<kRows>() with the fewest rows that a tile is compiled for and that hold
// `rows`. Spare rows are computed, and ignored.
template <class Visitor>
inline void with_tile_rows(int rows, const Visitor& visit) {
  if (rows == 1) return visit.template operator()<1>();
  if (rows <= kTileRows / 3) return visit.template operator()<kTileRows / 3>();
  if (rows <= kTileRows * 2 / 3) return visit.template operator()<kTileRows * 2 / 3>();
  visit.template operator()<kTileRows>();
}

// tile += x[row][input] × weights[input][output], in the order of the inputs.
template <class AnyTile, class Weights>
[[gnu::always_inline]] inline void add_products(AnyTile& tile, const float (*x)[kSpan],
                                                Range inputs, const Weights& weights) {
  for (int input = inputs.begin; input < inputs.end; ++input) {
    weights.prefetch(input);
    Floats column[AnyTile::kVectors];
    WARPFUSE_UNROLL
    for (int vector = 0; vector < AnyTile::kVectors; ++vector) {
      column[vector] = weights.read(input, vector * kLanes);
    }
    for_each_sum<AnyTile>([&](int row, int vector) {
      tile.sums[row][vector] = fused(splat(x[row][input]), column[vector], tile.sums[row][vector]);
    });
  }
}

// Weights for add_products(), from some output of a panel on.
template <class Element>
struct PlainWeights {
  const Element* first;

  void prefetch(ptrdiff_t input) const { prefetch_after(first + input * kPanelRows); }
  Floats read(ptrdiff_t input, int output) const {
    return load(first + input * kPanelRows + output);
  }
};

}  // namespace
}  // namespace warpfuse::cpu
