// Attention over the paged cache: a tile of queries meets a page at a time, with a running softmax.
#pragma once

#include "cpu/simd/tile.h"

namespace warpfuse::cpu {
namespace {

static_assert(kPageTokens == kSpan);

inline void append(const KvPool& pool, const KvPool::Entry& entry) {
  const int size = pool.head_size();
  pool.with_elements([&]<class Element>() {
    const auto put = [&](const float* source, int count, Element* target) {
      const Floats some = load_some(source, count);
      store(std::is_same_v<Element, E4m3> ? rounded_to(pool.dtype(), some) : some, target);
    };
    const Panels values = pool.values<Element>(entry.page, entry.head);
    for (int index = 0; entry.value != nullptr && index < size; index += kLanes) {
      put(entry.value + index, size - index, values.address(index, entry.token));
    }
    if (entry.key == nullptr) return;
    Element key[kMaxHeadSize];
    for (int index = 0; index < size; index += kLanes)
      put(entry.key + index, size - index, key + index);
    Element* column = pool.keys<Element>(entry.page, entry.head).address(entry.token, 0);
    for (ptrdiff_t index = 0; index < size; ++index) column[index * kPanelRows] = key[index];
  });
}

// Some rows of a product with keys or values.
struct CacheProduct {
  const float (*x)[kSpan];
  float (*y)[kSpan];
  int rows;
};

// Continues each sum of y where it stands, so cutting the inputs anywhere changes no bit.
template <class Element>
inline void add_cache_product(CacheProduct product, Panels<Element> matrix, Range outputs,
                              Range inputs) {
  if (inputs.begin >= inputs.end) return;
  with_tile_rows(product.rows, [&]<int kRows>() {
    using Sums = Tile<Floats, kRows>;
    for (int output = outputs.begin; output < outputs.end; output += Sums::kOutputs) {
      Sums tile;
      for_each_sum<Sums>([&](int row, int vector) {
        tile.sums[row][vector] = load(&product.y[row][output + vector * kLanes]);
      });
      add_products(tile, product.x, inputs, PlainWeights<Element>{matrix.address(output, 0)});
      for_each_sum<Sums>([&](int row, int vector) {
        store(tile.sums[row][vector], &product.y[row][output + vector * kLanes]);
      });
    }
  });
}

inline void clear(float* row, Range range) {
  for (int index = range.begin; index < range.end; index += kLanes) store(Floats{}, row + index);
}

inline Range hull(Range a, Range b) { return {std::min(a.begin, b.begin), std::max(a.end, b.end)}; }

inline Range within_page(Range positions, int index) {
  return {std::clamp(positions.begin - index * kPageTokens, 0, kPageTokens),
          std::clamp(positions.end - index * kPageTokens, 0, kPageTokens)};
}

inline Range whole_panels(Range range) {
  return {range.begin / kPanelRows * kPanelRows, round_up(range.end, kPanelRows)};
}

template <class Element>
class QueryTile {
 public:
  QueryTile(const Queries& queries, std::span<const Query> each)
      : queries_(queries),
        each_(each),
        count_(static_cast<int>(each.size())),
        size_(queries.pool->head_size()) {
    const Range padded{0, round_up(size_, kPanelRows)};
    with_tile_rows(count_, [&]<int kRows>() { tile_rows_ = kRows; });
    for (int row = 0; row < count_; ++row) {
      for (int index = 0; index < size_; index += kLanes) {
        store(load_some(each[row].head + index, size_ - index) * queries.scale,
              &heads_[index / kSpan][row][index % kSpan]);
      }
      each[row].result->peak = std::numeric_limits<float>::lowest();
      clear(each[row].result->sums, padded);
      totals_[row] = Floats{};
    }
    for (int row = count_; row < tile_rows_; ++row) {
      for (int first = 0; first < size_; first += kSpan)
        clear(heads_[first / kSpan][row], whole_panels(span_from(first)));
    }
  }

  void run() {
    Range all = each_.front().positions;
    for (const Query& query : each_) all = hull(all, query.positions);
    for (int index = all.begin / kPageTokens; index * kPageTokens < all.end; ++index) {
      if (all.begin < all.end) add_page(index, within_page(all, index));
    }
    for (int row = 0; row < count_; ++row) each_[row].result->total = sum_of(totals_[row]);
  }

 private:
  // A head is taken a span at a time. This gives the elements of one, counted from its first.
  Range span_from(int first) const { return {0, std::min(kSpan, size_ - first)}; }

  void add_page(int index, Range tokens) {
    const int page = queries_.pages[index];
    score(queries_.pool->keys<Element>(page, queries_.kv_head), whole_panels(tokens));

    Range seen[kTileRows];
    float decays[kTileRows];
    for (int row = 0; row < count_; ++row) {
      seen[row] = within_page(each_[row].positions, index);
      decays[row] = online_softmax(row, seen[row]);
    }

    const Panels values = queries_.pool->values<Element>(page, queries_.kv_head);
    for (int first = 0; first < size_; first += kSpan) {
      const Range elements = span_from(first);
      sum_values(values.from(first, 0), whole_panels(elements), seen);
      for (int row = 0; row < count_; ++row) {
        float* sums = each_[row].result->sums + first;
        for (int next = 0; next < elements.end; next += kLanes) {
          store(fused(load(sums + next), splat(decays[row]), load(&page_sums_[row][next])),
                sums + next);
        }
      }
    }
  }

  void score(Panels<Element> keys, Range tokens) {
    for (int first = 0; first < size_; first += kSpan) {
      const auto sums = first == 0 ? weights_ : page_sums_;
      for (int row = 0; row < tile_rows_; ++row) clear(sums[row], tokens);
      add_cache_product({heads_[first / kSpan], sums, count_}, keys.from(0, first), tokens,
                        span_from(first));
      for (int row = 0; first > 0 && row < count_; ++row) {
        for (int token = tokens.begin; token < tokens.end; token += kLanes)
          store(load(&weights_[row][token]) + load(&sums[row][token]), &weights_[row][token]);
      }
    }
  }

  // Turns a row's scores into weights, and gives the factor by which its earlier ones have shrunk.
  float online_softmax(int row, Range seen) {
    if (seen.begin >= seen.end) return 1;
    float* scores = weights_[row];
    const Range vectors{seen.begin / kLanes * kLanes, round_up(seen.end, kLanes)};
    // Unseen keys may be anything, NaN included.
    std::fill(scores + vectors.begin, scores + seen.begin, -kInfinity);
    std::fill(scores + seen.end, scores + vectors.end, -kInfinity);

    float& peak = each_[row].result->peak;
    const Floats old_peak = splat(peak);
    Floats peaks = old_peak;
    for (int token = vectors.begin; token < vectors.end; token += kLanes) {
      peaks = larger(load(scores + token), peaks);
    }
    peak = maximum_of(peaks);
    peaks = splat(peak);

    Floats totals{};
    for (int token = vectors.begin; token < vectors.end; token += kLanes) {
      const Floats weights = exponential(load(scores + token) - peaks);
      store(weights, scores + token);
      totals += weights;
    }
    const Floats decay = exponential(old_peak - peaks);
    totals_[row] = fused(totals_[row], decay, totals);
    return decay[0];
  }

  // A weight of zero would not hide a NaN, so the tile shares only the tokens that all rows see.
  void sum_values(Panels<Element> values, Range elements, const Range* seen) {
    for (int row = 0; row < tile_rows_; ++row) clear(page_sums_[row], elements);
    Range shared = seen[0];
    for (int row = 1; row < count_; ++row) {
      shared = {std::max(shared.begin, seen[row].begin), std::min(shared.end, seen[row].end)};
    }
    shared.end = std::max(shared.end, shared.begin);
    const auto add = [&](int row, int rows, Range tokens) {
      add_cache_product({weights_ + row, page_sums_ + row, rows}, values, elements, tokens);
    };
    for (int row = 0; row < count_; ++row) {
      add(row, 1, {seen[row].begin, std::min(seen[row].end, shared.begin)});
    }
    add(0, count_, shared);
    for (int row = 0; row < count_; ++row) add(row, 1, {shared.end, seen[row].end});
  }

  const Queries& queries_;
  const std::span<const Query> each_;
  const int count_;
  const int size_;  // of a head
  int tile_rows_ = 0;

  alignas(64) float heads_[kMaxHeadSize / kSpan][kTileRows][kSpan];
  alignas(64) float weights_[kTileRows][kSpan];
  alignas(64) float page_sums_[kTileRows][kSpan];  // of one span, of scores or of values
  Floats totals_[kTileRows];
};

inline void attend(const Queries& queries) {
  queries.pool->with_elements([&]<class Element>() {
    for (size_t first = 0; first < queries.each.size(); first += kTileRows) {
      const size_t count = std::min<size_t>(kTileRows, queries.each.size() - first);
      QueryTile<Element>(queries, queries.each.subspan(first, count)).run();
    }
  });
}

}  // namespace
}  // namespace warpfuse::cpu
