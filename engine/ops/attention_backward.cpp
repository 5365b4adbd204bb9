#include <algorithm>
#include <numeric>

#include "ops/head_cache.h"
#include "ops/ops.h"

namespace warpfuse::ops {
namespace {

using cpu::GradientTile;
using cpu::kMaxTileRows;

static_assert(kMaxHeadDim <= cpu::kSpan, "a head fits a GradientTile");

// The arrays of the other side, in its HeadCache.
constexpr int kHeads = 0;
constexpr int kPartners = 1;

// The queries are one side and the keys the other. The attention weights are computed twice, once
// for each side's gradients. In return no two tasks add to one gradient.
class Backward {
 public:
  Backward(const Cpu& cpu, const AttentionCall& call, const Gradients& gradients)
      : cpu_(cpu),
        call_(call),
        gradients_(gradients),
        pitch_(round_up(call.queries.tokens(), kPageTokens)),
        log_sums_(call.queries.count() * pitch_),
        offsets_(log_sums_.size()) {}

  void run() {
    cpu_.pool.parallel_for(call_.queries.count(), [&](int head) { summarize(head); });
    run_side({call_.queries, gradients_.results, call_.group()}, {call_.keys, call_.values, 1},
             &Backward::finish_queries);
    run_side({call_.keys, call_.values, 1}, {call_.queries, gradients_.results, call_.group()},
             &Backward::finish_keys);
  }

 private:
  struct Side {
    const Heads& heads;
    const Heads& partners;  // as in GradientTile
    int group;              // its heads for each KV head
  };

  // Some tokens of one head.
  struct Work {
    const HeadCache& others;
    int head;
    int first;
    GradientTile tile;
  };

  // Gathers each query's log-sum-exp, and its offset, which FlashAttention calls D.
  void summarize(int head) {
    float result[kMaxHeadDim];
    float gradient[kMaxHeadDim];
    for (int token = 0; token < call_.queries.tokens(); ++token) {
      cpu_.read(call_.log_sums, head, token, &log_sums_[head * pitch_ + token]);
      cpu_.read(call_.results, head, token, result);
      cpu_.read(gradients_.results, head, token, gradient);
      offsets_[head * pitch_ + token] =
          std::transform_reduce(result, result + call_.results.size(), gradient, 0.0F);
    }
  }

  void run_side(Side own, Side other, void (Backward::*finish)(Work&) const) const {
    const int tiles = ceil_div(own.heads.tokens(), kMaxTileRows);
    HeadCache cache(cpu_, other.heads, other.group, /*pairs=*/2);
    cache.for_each_part([&](cpu::Range kv_heads) {
      cache.fill(kHeads, other.heads, other.heads);
      cache.fill(kPartners, other.partners, other.partners);
      cpu_.pool.parallel_for((kv_heads.end - kv_heads.begin) * own.group * tiles, [&](int task) {
        Work work{cache, kv_heads.begin * own.group + task / tiles, task % tiles * kMaxTileRows};
        GradientTile& tile = work.tile;
        tile.rows = std::min(kMaxTileRows, own.heads.tokens() - work.first);
        for (int row = 0; row < tile.rows; ++row) {
          cpu_.read(own.heads, work.head, work.first + row, tile.heads[row]);
          cpu_.read(own.partners, work.head, work.first + row, tile.partners[row]);
        }
        (this->*finish)(work);
      });
    });
  }

  void finish_queries(Work& work) const {
    auto& [keys, head, first, tile] = work;
    for (int row = 0; row < tile.rows; ++row) {
      tile.positions[row] = {0, call_.keys_seen_by(first + row)};
    }
    add_gradients(work, /*rows_are_keys=*/false, head / call_.group(), head * pitch_ + first);
    for (int row = 0; row < tile.rows; ++row) {
      cpu_.write(tile.head_gradients[row], gradients_.queries, head, first + row);
    }
  }

  void finish_keys(Work& work) const {
    auto& [queries, kv_head, first, tile] = work;
    for (int row = 0; row < tile.rows; ++row) {
      tile.positions[row] = {call_.first_query_to_see(first + row), call_.queries.tokens()};
    }
    for (int head = kv_head * call_.group(); head < (kv_head + 1) * call_.group(); ++head) {
      add_gradients(work, /*rows_are_keys=*/true, head, head * pitch_);
    }
    for (int row = 0; row < tile.rows; ++row) {
      cpu_.write(tile.head_gradients[row], gradients_.keys, kv_head, first + row);
      cpu_.write(tile.value_gradients[row], gradients_.values, kv_head, first + row);
    }
  }

  void add_gradients(Work& work, bool rows_are_keys, int other_head, size_t first_query) const {
    cpu_.kernels.add_gradients({.rows_are_keys = rows_are_keys,
                                .scale = call_.scale,
                                .pool = &work.others.pool(),
                                .head = work.others.place_of(kHeads, other_head),
                                .partner = work.others.place_of(kPartners, other_head),
                                .log_sums = log_sums_.data() + first_query,
                                .offsets = offsets_.data() + first_query},
                               work.tile);
  }

  const Cpu& cpu_;
  const AttentionCall& call_;
  const Gradients& gradients_;
  const size_t pitch_;
  std::vector<float> log_sums_, offsets_;  // [query head][pitch_]
};

}  // namespace

void attention_backward(const Cpu& cpu, const AttentionCall& call, const Gradients& gradients) {
  Backward(cpu, call, gradients).run();
}

}  // namespace warpfuse::ops
