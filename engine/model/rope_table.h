// The cosines and sines that every back end rotates by.
#pragma once

#include <cmath>
#include <span>

#include "model/spec.h"

namespace warpfuse {

// As Rope::query_beta says.
inline float query_factor(const Rope& rope, int position) {
  const int periods = position / rope.query_period;
  return 1 + rope.query_beta * std::log1p(static_cast<float>(periods));
}

// Fills `table`, [positions, rope.pairs(), {cos, sin}]. The angle is rounded to FP32 as in
// transformers: models were trained with that rounding, and it is large at long positions.
inline void fill_rope_table(const Rope& rope, std::span<float> table) {
  const size_t pairs = rope.inverse_frequencies.size();
  for (size_t entry = 0; entry < table.size() / 2; ++entry) {
    const size_t position = entry / pairs;
    const float angle = static_cast<float>(position) * rope.inverse_frequencies[entry % pairs];
    table[2 * entry] = std::cos(angle) * rope.magnitude;
    table[2 * entry + 1] = std::sin(angle) * rope.magnitude;
  }
}

}  // namespace warpfuse
