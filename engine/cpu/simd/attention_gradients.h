// Attention's backward pass: a tile meets a page at a time, and computes its weights again.
#pragma once

#include "cpu/simd/attention.h"

namespace warpfuse::cpu {
namespace {

// `rows` of the tile fit in registers, and `tokens` are those of the page that any of them meets.
template <class Element>
inline void add_page_gradients(const GradientPass& pass, GradientTile& tile, Range rows, int page,
                               Range tokens) {
  const KvPool& pool = *pass.pool;
  const int first = rows.begin;
  const int count = rows.end - first;
  const Range elements{0, pool.head_size()};
  const Range panels = whole_panels(tokens);

  // The scores, and the gradients of their weights.
  alignas(64) float weights[kTileRows][kSpan]{};
  alignas(64) float slopes[kTileRows][kSpan]{};
  add_cache_product({tile.heads + first, weights, count}, pool.keys<Element>(page, pass.head),
                    panels, elements);
  add_cache_product({tile.partners + first, slopes, count}, pool.keys<Element>(page, pass.partner),
                    panels, elements);

  // The weights, and the gradients of the scores.
  for (int row = 0; row < count; ++row) {
    const Range met = within_page(tile.positions[first + row], page);
    for (int token = panels.begin; token < panels.end; token += kLanes) {
      const auto of_queries = [&](const float* values) {
        return pass.rows_are_keys ? load(values + ptrdiff_t{page} * kPageTokens + token)
                                  : splat(values[first + row]);
      };
      const Floats weight =
          exponential(load(&weights[row][token]) * pass.scale - of_queries(pass.log_sums));
      const Floats slope = weight * (load(&slopes[row][token]) - of_queries(pass.offsets));
      const Ints each = lane_numbers() + token;
      const Ints meets = (each >= met.begin) & (each < met.end);
      store(Floats(Ints(weight) & meets), &weights[row][token]);
      store(Floats(Ints(slope * pass.scale) & meets), &slopes[row][token]);
    }
  }

  add_cache_product({slopes, tile.head_gradients + first, count},
                    pool.values<Element>(page, pass.head), whole_panels(elements), tokens);
  if (!pass.rows_are_keys) return;
  add_cache_product({weights, tile.value_gradients + first, count},
                    pool.values<Element>(page, pass.partner), whole_panels(elements), tokens);
}

inline void add_gradients(const GradientPass& pass, GradientTile& tile) {
  for (int first = 0; first < tile.rows; first += kTileRows) {
    const Range rows{first, std::min(first + kTileRows, tile.rows)};
    Range all = tile.positions[first];
    for (int row = first; row < rows.end; ++row) all = hull(all, tile.positions[row]);
    pass.pool->with_elements([&]<class Element>() {
      for (int page = all.begin / kPageTokens; page * kPageTokens < all.end; ++page) {
        add_page_gradients<Element>(pass, tile, rows, page, within_page(all, page));
      }
    });
  }
}

}  // namespace
}  // namespace warpfuse::cpu
