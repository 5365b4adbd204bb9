#include "cpu/attention.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace warpfuse::cpu {
namespace {

// A lone generated row has too few KV heads to keep the threads evenly busy, so its pages are
// shared out too. The cuts depend on its position alone.
constexpr int kSplits = 4;

Range split_of(Range positions, int split) {
  const int first = positions.begin / kPageTokens;
  const int pages = ceil_div(positions.end, kPageTokens) - first;
  const auto cut = [&](int index) {
    const int page = first + ceil_div(pages * index, kSplits);
    return std::clamp(page * kPageTokens, positions.begin, positions.end);
  };
  return {cut(split), cut(split + 1)};
}

// The sink is one more score, which has no value.
void merge(std::span<const WeightedSum> parts, float sink, float value_scale,
           std::span<float> head) {
  const float peak = std::max(std::ranges::max_element(parts, {}, &WeightedSum::peak)->peak, sink);
  std::array<float, kSplits> weights{};
  float total = std::exp(sink - peak);
  for (size_t part = 0; part < parts.size(); ++part) {
    weights[part] = parts[part].peak == peak ? 1 : std::exp(parts[part].peak - peak);
    total += weights[part] * parts[part].total;
  }
  std::ranges::fill(head, 0.0F);
  for (size_t part = 0; part < parts.size(); ++part) {
    const float share = weights[part] / total * value_scale;
    for (size_t index = 0; index < head.size(); ++index) {
      head[index] += share * parts[part].sums[index];
    }
  }
}

}  // namespace

WeightedSum* allocate_splits(const Plan& plan, int max_rows, Arena& arena) {
  int heads = 0;
  for (const Stage& stage : plan.stages) {
    if (const auto* attention = std::get_if<Attention>(&stage))
      heads = std::max(heads, attention->shape.heads);
  }
  return arena.allocate<WeightedSum>(size_t{kSplits} * heads * std::min(max_rows, kDecodeRows));
}

void AttentionStep::run(std::span<const Row> rows, Rows queries, Rows results) const {
  while (!rows.empty()) {
    const RowKind kind = rows.front().kind;
    const auto other = std::ranges::find_if(rows, [&](const Row& row) { return row.kind != kind; });
    auto count = static_cast<int>(other - rows.begin());
    if (kind == RowKind::kPrompt) {
      run_prompt_rows(rows.first(count), queries, results);
    } else {
      count = std::min(count, kDecodeRows);
      run_generated_rows(rows.first(count), queries, results);
    }
    rows = rows.subspan(count);
    queries = queries.from(count);
    results = results.from(count);
  }
}

// A task has consecutive queries of one KV head, from several rows. A thread's tasks follow each
// other along the rows, and so find their keys and values in its cache.
void AttentionStep::run_prompt_rows(std::span<const Row> rows, Rows queries, Rows results) const {
  const int per_kv_head = static_cast<int>(rows.size()) * group();
  const int tiles = ceil_div(per_kv_head, kMaxTileRows);
  pool.parallel_for(stage.shape.kv_heads * tiles, [&](int task) {
    const int kv_head = task / tiles;
    const int end = std::min((task % tiles + 1) * kMaxTileRows, per_kv_head);
    for (int next = task % tiles * kMaxTileRows; next < end;) {
      const int32_t* pages = pages_of(rows[next / group()]);
      const int first = next;
      std::array<Query, kMaxTileRows> tile;
      std::array<WeightedSum, kMaxTileRows> sums;
      size_t count = 0;
      for (; next < end && pages_of(rows[next / group()]) == pages; ++next, ++count) {
        const int row = next / group();
        const int head = kv_head * group() + next % group();
        tile[count] = {query_of(queries, row, head), seen_by(rows[row]), &sums[count]};
      }
      attend(std::span(tile).first(count), kv_head, pages);
      for (int each = first; each < next; ++each) {
        finish({&sums[each - first], 1}, queries, results, each / group(),
               kv_head * group() + each % group());
      }
    }
  });
}

void AttentionStep::run_generated_rows(std::span<const Row> rows, Rows queries,
                                       Rows results) const {
  const auto count = static_cast<int>(rows.size());
  const HeadShape shape = stage.shape;
  const auto splits_of = [&](int row, int head) {
    return std::span(splits + ptrdiff_t{kSplits} * (row * shape.heads + head), kSplits);
  };

  // The heads of a page follow each other in memory, and so do their tasks.
  pool.parallel_for(count * shape.kv_heads * kSplits, [&](int task) {
    const int kv_head = task % shape.kv_heads;
    const int split = task / shape.kv_heads % kSplits;
    const int row = task / kSplits / shape.kv_heads;
    const Range positions = split_of(seen_by(rows[row]), split);
    std::array<Query, kMaxTileRows> tile;
    for (int first = 0; first < group(); first += kMaxTileRows) {
      const auto some = std::span(tile).first(std::min(kMaxTileRows, group() - first));
      int head = kv_head * group() + first;
      for (Query& query : some) {
        query = {query_of(queries, row, head), positions, &splits_of(row, head)[split]};
        ++head;
      }
      attend(some, kv_head, pages_of(rows[row]));
    }
  });
  pool.parallel_for(count, [&](int row) {
    for (int head = 0; head < shape.heads; ++head)
      finish(splits_of(row, head), queries, results, row, head);
  });
}

void AttentionStep::attend(std::span<const Query> queries, int kv_head,
                           const int32_t* pages) const {
  kernels.attend({.each = queries,
                  .scale = stage.scale * stage.cache_scales.key,
                  .pool = &cache,
                  .kv_head = kv_head,
                  .pages = pages});
}

void AttentionStep::finish(std::span<const WeightedSum> parts, Rows queries, Rows results, int row,
                           int head) const {
  const std::span<float> result = head_of(results, row, head);
  const float sink = stage.sinks ? stage.sinks.at(0, head) : -INFINITY;
  merge(parts, sink, stage.cache_scales.value, result);
  if (!stage.shape.gated) return;
  kernels.gate_row(head_of(queries, row, stage.shape.gate(head)).data(), result.data(),
                   stage.shape.head_size);
}

const float* AttentionStep::query_of(Rows queries, int row, int head) const {
  return head_of(queries, row, stage.shape.query(head)).data();
}

std::span<float> AttentionStep::head_of(Rows heads, int row, int head) const {
  const size_t size = stage.shape.head_size;
  return {heads[row] + head * size, size};
}

Range AttentionStep::seen_by(const Row& row) const {
  const int last = stage.block_size > 0 ? row.segment_end - 1 : row.position;
  return {first_visible(last, stage.window), last + 1};
}

}  // namespace warpfuse::cpu
