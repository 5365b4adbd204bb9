#include <algorithm>
#include <cmath>

#include "ops/head_cache.h"
#include "ops/ops.h"

namespace warpfuse::ops {
namespace {

using cpu::kMaxTileRows;

// The queries of a KV head are counted through its group first, so that a tile sees the same keys.
void attend_tile(const Cpu& cpu, const AttentionCall& call, const HeadCache& cache, int kv_head,
                 int first) {
  const int group = call.group();
  const int count = std::min(kMaxTileRows, call.queries.tokens() * group - first);
  const auto head_of = [&](int row) { return kv_head * group + (first + row) % group; };
  const auto token_of = [&](int row) { return (first + row) / group; };

  float heads[kMaxTileRows][kMaxHeadDim];
  cpu::Query queries[kMaxTileRows];
  cpu::WeightedSum results[kMaxTileRows];
  for (int row = 0; row < count; ++row) {
    cpu.read(call.queries, head_of(row), token_of(row), heads[row]);
    queries[row] = {heads[row], {0, call.keys_seen_by(token_of(row))}, &results[row]};
  }
  cpu.kernels.attend({.each = std::span(queries).first(count),
                      .scale = call.scale,
                      .pool = &cache.pool(),
                      .kv_head = cache.place_of(0, kv_head),
                      .pages = cache.pages()});

  for (int row = 0; row < count; ++row) {
    auto& [sums, peak, total] = results[row];
    const float share = total == 0 ? 0 : 1 / total;
    for (float& sum : std::span(sums).first(call.results.size())) sum *= share;
    const float log_sum = peak + std::log(total);
    cpu.write(sums, call.results, head_of(row), token_of(row));
    cpu.write(&log_sum, call.log_sums, head_of(row), token_of(row));
  }
}

}  // namespace

void attention(const Cpu& cpu, const AttentionCall& call) {
  const int tiles = ceil_div(call.queries.tokens() * call.group(), kMaxTileRows);
  HeadCache cache(cpu, call.keys, /*group=*/1, /*pairs=*/1);
  cache.for_each_part([&](cpu::Range kv_heads) {
    cache.fill(0, call.keys, call.values);
    cpu.pool.parallel_for((kv_heads.end - kv_heads.begin) * tiles, [&](int task) {
      attend_tile(cpu, call, cache, kv_heads.begin + task / tiles, task % tiles * kMaxTileRows);
    });
  });
}

}  // namespace warpfuse::ops
