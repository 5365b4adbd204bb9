// The gated delta rule. The columns of S are independent, so the rows pass it a panel at a time.
#pragma once

#include "cpu/simd/tile.h"

namespace warpfuse::cpu {
namespace {

static_assert(kMaxDeltaHeadSize == kSpan);

// Each needs three registers: for δ, for the result and for the next row's Sᵀk.
constexpr int kDeltaVectors = std::min(kPanelRows / kLanes, kRegisters / 8);

// Takes some columns of a panel through the rows, given the first row's Sᵀk in `recalled`. The pass
// that updates S for one row also sums the next one's, in the same order as add_products() would.
inline void update_columns(Panels<float> state, int first, const float* recalled,
                           std::span<DeltaRow> rows) {
  using Sums = Floats[kDeltaVectors];
  const auto for_each_vector = [](const auto& visit) {
    WARPFUSE_UNROLL
    for (int vector = 0; vector < kDeltaVectors; ++vector) visit(vector, vector * kLanes);
  };

  Sums next;
  for_each_vector([&](int vector, int offset) { next[vector] = load(recalled + offset); });
  for (size_t index = 0; index < rows.size(); ++index) {
    DeltaRow& row = rows[index];
    const float* next_key = rows[std::min(index + 1, rows.size() - 1)].key;
    const Floats decay = splat(row.decay);
    Sums delta;
    Sums results{};
    for_each_vector([&](int vector, int offset) {
      delta[vector] = fused(-decay, next[vector], load(row.value + first + offset)) * row.beta;
      next[vector] = Floats{};
    });
    float* line = state.address(first, 0);
    for (int input = 0; input < state.columns; ++input, line += kPanelRows) {
      const Floats key = splat(row.key[input]);
      const Floats query = splat(row.query[input]);
      const Floats later_key = splat(next_key[input]);
      for_each_vector([&](int vector, int offset) {
        const Floats updated = fused(key, delta[vector], load(line + offset) * decay);
        store(updated, line + offset);
        results[vector] = fused(query, updated, results[vector]);
        next[vector] = fused(later_key, updated, next[vector]);
      });
    }
    for_each_vector(
        [&](int vector, int offset) { store(results[vector], row.value + first + offset); });
  }
}

inline void apply_delta_rule(Panels<float> state, int value_size, std::span<DeltaRow> rows) {
  using Sums = Tile<Floats, 1>;
  static_assert(Sums::kVectors % kDeltaVectors == 0);
  for (int first = 0; first < value_size; first += Sums::kOutputs) {
    Sums tile{};
    add_products(tile, &rows.front().key, {0, state.columns},
                 PlainWeights<float>{state.address(first, 0)});
    alignas(64) float recalled[Sums::kOutputs];
    store_bits(tile, recalled);
    for (int offset = 0; offset < Sums::kOutputs; offset += kDeltaVectors * kLanes)
      update_columns(state, first + offset, recalled + offset, rows);
  }
}

}  // namespace
}  // namespace warpfuse::cpu
