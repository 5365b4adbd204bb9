// Flash attention with wgmma. Keys come a page at a time, and a page that a row cannot see leaves
// it unchanged, so its result does not depend on how its prompt was cut.
#pragma once

#include "cuda/attention/accumulators.cuh"
#include "cuda/hopper/head_copies.cuh"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/softmax.cuh"
#include "cuda/pass/launch.cuh"
#include "cuda/ptx/math.cuh"

namespace warpfuse::cuda {

static_assert(kHopperQueryRows == kConsumerGroups * ptx::kWarpgroupRows &&
              kHopperQueryRows == kPageTokens);

template <int kSlabs>
struct AttentionShared {
  using Stages = Pipeline<2, kSlabs * kSlabBytes>;
  Stages queries, keys, values;
};

// `Heads` is PagedCopies or StridedCopies.
template <class T, int kSlabs, class Heads>
class HopperAttention {
 public:
  __device__ __forceinline__ HopperAttention(const Heads& heads,
                                             const AttentionShared<kSlabs>& shared)
      : heads_(heads), queries_(shared.queries), keys_(shared.keys), values_(shared.values) {}

  __device__ __forceinline__ void produce() {
    if (!is_producer()) return;
    const auto send = [](Cursor& cursor, auto copy_slab) {
      cursor.claim(kSlabs * kSlabBytes);
      for (int slab = 0; slab < kSlabs; ++slab)
        copy_slab(SlabTarget{slab, cursor.data() + slab * kSlabBytes, cursor.filled()});
      cursor.advance();
    };
    heads_.template for_each_span<kHopperQueryRows>([&](const QuerySpan& span) {
      send(queries_, [&](SlabTarget to) { heads_.copy_queries(to, span); });
      for (int page = first_page(span); page <= last_page(span); ++page) {
        const auto tokens = heads_.find_page(span, page * kPageTokens);
        send(keys_, [&](SlabTarget to) { heads_.copy_page(to, tokens, KeyOrValue::kKey); });
        send(values_, [&](SlabTarget to) { heads_.copy_page(to, tokens, KeyOrValue::kValue); });
      }
    });
  }

  // A page's softmax runs while the tensor cores add up the values of the page before.
  __device__ __forceinline__ void consume() {
    if (group_ == 1) pass_turn();
    heads_.template for_each_span<kHopperQueryRows>([&](const QuerySpan& span) {
      const auto queries =
          ptx::SharedOperand::at(queries_.acquire() + group_ * ptx::kWarpgroupRows * kLineBytes);
      RunningSoftmax softmax(heads_.scale_log2());
      Scores scores;
      Weights weights;
      Outputs outputs = {};
      const auto weigh = [&](int page) {
        ptx::pin(scores);
        keys_.release(), keys_.advance();
        mask(scores, span, page);
        softmax.weigh(scores);
        ptx::pin(scores);
      };
      const auto finish_values = [&] {
        ptx::wait_products<0>();
        ptx::pin(outputs);
        values_.release(), values_.advance();
      };

      take_turn([&] { start_scores(scores, queries); });
      ptx::wait_products<0>();
      weigh(first_page(span));
      narrow<T>(scores, weights);
#pragma unroll 1
      for (int page = first_page(span) + 1; page <= last_page(span); ++page) {
        take_turn([&] { start_scores(scores, queries), start_values(outputs, weights); });
        ptx::wait_products<1>();
        weigh(page);
        finish_values();
        softmax.rescale(outputs);
        narrow<T>(scores, weights);
      }
      queries_.release(), queries_.advance();
      start_values(outputs, weights);
      finish_values();
      store(outputs, softmax, span);
    });
  }

 private:
  using Cursor = typename AttentionShared<kSlabs>::Stages::Cursor;
  using Scores = float[kPageTokens / 2];
  using Weights = ptx::Fragment[kPageTokens / 16];
  using Outputs = float[kSlabs * kBlockColumns / 2];

  __device__ __forceinline__ static int first_page(const QuerySpan& span) {
    return span.first_key(0) / kPageTokens;
  }
  __device__ __forceinline__ static int last_page(const QuerySpan& span) {
    return max(span.end_key() - 1, 0) / kPageTokens;
  }

  // The warpgroups issue their products in turn, so that each has its softmax during the other's.
  template <class Issue>
  __device__ __forceinline__ void take_turn(Issue issue) const {
    ptx::sync_barrier(1 + group_, kConsumerThreads);
    issue();
    pass_turn();
  }

  __device__ __forceinline__ void pass_turn() const {
    ptx::arrive_at_barrier(2 - group_, kConsumerThreads);
  }

  __device__ __forceinline__ void start_scores(Scores& scores, ptx::SharedOperand queries) const {
    const auto keys = ptx::SharedOperand::at(keys_.acquire());
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < kSlabs * kBlockSteps; ++step) {
      const int offset = step / kBlockSteps * kSlabBytes + step % kBlockSteps * kStepBytes;
      ptx::wgmma<T>(scores, queries + offset, keys + offset, step > 0);
    }
    ptx::commit_products();
  }

  __device__ __forceinline__ void start_values(Outputs& outputs, const Weights& weights) const {
    const auto values = ptx::SharedOperand::at(values_.acquire(), kSlabBytes);
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < kPageTokens / 16; ++step) {
      ptx::wgmma<T, true>(outputs, weights[step], values + step * kBlockBytes, true);
    }
    ptx::commit_products();
  }

  __device__ __forceinline__ static void mask(Scores& scores, const QuerySpan& span, int page) {
    const int start = page * kPageTokens;
    if (start + kPageTokens <= span.end_key(0) && start >= span.first_key(kHopperQueryRows - 1))
      return;
    const int own_start = start + lane_index() % 4 * 2;
    int first[2];
    unsigned count[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first[half] = span.first_key(own_row(half)) - own_start;
      count[half] = span.end_key(own_row(half)) - own_start - first[half];
    }
#pragma unroll
    for (int i = 0; i < kPageTokens / 2; ++i) {
      const unsigned index = i / 4 * 8 + i % 2 - first[i / 2 % 2];
      scores[i] = index < count[i / 2 % 2] ? scores[i] : -INFINITY;
    }
  }

  __device__ __forceinline__ void store(const Outputs& outputs, const RunningSoftmax& softmax,
                                        const QuerySpan& span) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 maximum_and_sum = softmax.maximum_and_sum(half);
      if (own_row(half) >= span.rows) continue;
      if (lane_index() % 4 == 0) heads_.keep_log_sum(span, own_row(half), maximum_and_sum);
      const float factor = maximum_and_sum.y == 0 ? 0 : ptx::fast_inverse(maximum_and_sum.y);
      store_row(heads_.template result<T>(span, own_row(half)), heads_.size(), outputs, half,
                factor);
    }
  }

  const Heads& heads_;
  const int group_ = ptx::warpgroup_index();
  Cursor queries_, keys_, values_;
};

}  // namespace warpfuse::cuda
