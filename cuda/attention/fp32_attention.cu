// Attention in true FP32, for validation. A warp takes one query, 32 keys at a time.
#include "cuda/attention/attention.h"
#include "cuda/attention/fp32_head.cuh"
#include "cuda/attention/paged_heads.cuh"
#include "cuda/attention/strided_heads.cuh"
#include "cuda/common/reduce.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kWarps = 16;

template <class Heads>
__device__ void attend(const Heads& heads, const QueryBlock& work, int row) {
  const auto vector = [&](int position, KeyOrValue part) {
    const float* base = heads.template base<float>(work, position, part);
    return [=](int element) { return base + Heads::index(position, element); };
  };
  const float* query = heads.template query<float>(work, row);
  float maximum = -INFINITY;
  float sum = 0;
  HeadVector<Heads::kMostChunks> output(heads.size());
  for (int start = work.first_key(row); start < work.end_key(row); start += 32) {
    // A lane scores one key
    const int tokens = min(32, work.end_key(row) - start);
    float score = -INFINITY;
    if (lane_index() < tokens)
      score = dot(query, vector(start + lane_index(), KeyOrValue::kKey), heads.size());

    // Online softmax, and the values by their weights
    const float new_maximum = fmaxf(maximum, max_lanes(score));
    const float decay = exp2f((maximum - new_maximum) * heads.scale_log2());
    const float weight = exp2f((score - new_maximum) * heads.scale_log2());
    maximum = new_maximum;
    sum = fmaf(sum, decay, sum_lanes(weight));
    output.add(decay, weight, tokens,
               [&](int token) { return vector(start + token, KeyOrValue::kValue); });
  }
  const float2 maximum_and_sum = {maximum * heads.scale_log2(), sum};
  if (lane_index() == 0) heads.store_log_sum_exp(work, row, maximum_and_sum);
  output.store(heads.template result<float>(work, row),
               output_factor(heads.denominator(work, maximum_and_sum)));
}

// The CTAs along y share a block's rows.
template <class Heads>
__global__ void __launch_bounds__(32 * kWarps) fp32_attention(const __grid_constant__ Heads heads) {
  heads.template for_each_query_block<kQueryTileRows>([&](const QueryBlock& work) {
    const int row = blockIdx.y * kWarps + warp_index();
    if (row < work.rows) attend(heads, work, row);
  });
}

template <class Heads>
void launch(const LaunchContext& context, const Heads& heads) {
  const dim3 grid(heads.work_tiles(kQueryTileRows), kQueryTileRows / kWarps);
  fp32_attention<<<grid, 32 * kWarps, 0, context.stream>>>(heads);
}

}  // namespace

void launch_fp32_attention(const PassContext& context, const AttentionOp& op, const Pass& pass) {
  launch(context, PagedHeads{op, pass});
}

void launch_fp32_attention(const LaunchContext& context, const StridedAttention& call) {
  launch(context, StridedHeads{call});
}

}  // namespace warpfuse::cuda
