// Attention in true FP32, for validation. A warp takes one query, 32 keys at a time.
#include "cuda/attention/paged_heads.cuh"
#include "cuda/attention/strided_heads.cuh"
#include "cuda/fp32/head_vector.cuh"
#include "cuda/pass/kernels.h"
#include "cuda/stages/reduce.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kWarps = 16;

template <class Heads>
__device__ void attend(const Heads& heads, const QuerySpan& span, int row) {
  const auto line = [&](int position, KeyOrValue part) {
    const float* base = heads.template base<float>(span, position, part);
    return [=](int element) { return base + Heads::index(position, element); };
  };
  const float* query = heads.template query<float>(span, row);
  float maximum = -INFINITY;
  float sum = 0;
  HeadVector output(heads.size());
  for (int start = span.first_key(row); start < span.end_key(row); start += 32) {
    const int tokens = min(32, span.end_key(row) - start);
    float score = -INFINITY;
    if (lane_index() < tokens)
      score = dot(query, line(start + lane_index(), KeyOrValue::kKey), heads.size());

    const float new_maximum = fmaxf(maximum, max_lanes(score));
    const float decay = exp2f((maximum - new_maximum) * heads.scale_log2());
    const float weight = exp2f((score - new_maximum) * heads.scale_log2());
    maximum = new_maximum;
    sum = fmaf(sum, decay, sum_lanes(weight));
    output.add(decay, weight, tokens,
               [&](int token) { return line(start + token, KeyOrValue::kValue); });
  }
  if (lane_index() == 0) heads.keep_log_sum(span, row, {maximum * heads.scale_log2(), sum});
  output.store(heads.template result<float>(span, row), output_factor(sum));
}

// The CTAs along y share a span's rows.
template <class Heads>
__global__ void __launch_bounds__(32 * kWarps) fp32_attention(const __grid_constant__ Heads heads) {
  heads.template for_each_span<kQueryTileRows>([&](const QuerySpan& span) {
    const int row = blockIdx.y * kWarps + warp_index();
    if (row < span.rows) attend(heads, span, row);
  });
}

template <class Heads>
void launch(const LaunchContext& context, const Heads& heads) {
  const dim3 grid(heads.pieces(kQueryTileRows), kQueryTileRows / kWarps);
  fp32_attention<<<grid, 32 * kWarps, 0, context.stream>>>(heads);
}

}  // namespace

void launch_fp32_attention(const PrefillContext& context, const AttentionOp& op, const Pass& pass) {
  launch(context, PagedHeads{op, context.space, pass});
}

void launch_fp32_attention(const LaunchContext& context, const StridedAttention& call) {
  launch(context, StridedHeads{call});
}

}  // namespace warpfuse::cuda
