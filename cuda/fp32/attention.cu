// Attention in true FP32, for validation. A warp takes one head of one row, 32 tokens at a time.
#include "cuda/prefill/kernels.h"
#include "cuda/stages/element.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kLaneElements = kMaxHeadSize / 32;

__device__ float dot(const float* query, const float* keys, int position, int elements) {
  float2 sums = {0, 0};
  for (int element = 0; element < elements; element += 2) {
    const auto q = reinterpret_cast<const float2&>(query[element]);
    const auto k =
        reinterpret_cast<const float2&>(keys[CacheLayout::index_in_head(position, element)]);
    sums = {fmaf(q.x, k.x, sums.x), fmaf(q.y, k.y, sums.y)};
  }
  return sums.x + sums.y;
}

__global__ void fp32_attention(const __grid_constant__ AttentionOp op,
                               const __grid_constant__ Workspace space, const Row* rows) {
  const size_t index = blockIdx.x;
  const Row row = rows[index];
  const int head = blockIdx.y;
  const int lane = threadIdx.x;
  const int elements = space.head_size;
  const float* query =
      static_cast<const float*>(op.input) + index * space.heads_pitch + head * elements;
  const auto cached = [&](int position, KeyOrValue part) {
    const int page = space.pages_of(row.slot)[position / kPageTokens];
    const int kv_head = head / space.group_heads;
    return static_cast<const float*>(op.cache) + space.cache.head_start(page, kv_head, part);
  };

  float maximum = -INFINITY;
  float sum = 0;
  float output[kLaneElements] = {};
  for (int start = first_visible(row.position, op.window); start <= row.position; start += 32) {
    const int tokens = min(32, row.position + 1 - start);
    float score = -INFINITY;
    if (lane < tokens)
      score = dot(query, cached(start + lane, KeyOrValue::kKey), start + lane, elements);

    const float new_maximum = fmaxf(maximum, max_lanes(score));
    const float decay = exp2f((maximum - new_maximum) * op.scale_log2);
    const float weight = exp2f((score - new_maximum) * op.scale_log2);
    maximum = new_maximum;
    sum = fmaf(sum, decay, sum_lanes(weight));

    float part[kLaneElements] = {};
    for (int token = 0; token < tokens; ++token) {
      const float* values = cached(start + token, KeyOrValue::kValue);
      const float tokens_weight = __shfl_sync(kAllLanes, weight, token);
#pragma unroll
      for (int i = 0; i < kLaneElements; ++i) {
        if (i * 32 >= elements) break;
        const float value = values[CacheLayout::index_in_head(start + token, i * 32 + lane)];
        part[i] = fmaf(tokens_weight, value, part[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) output[i] = fmaf(output[i], decay, part[i]);
  }

  float* to =
      static_cast<float*>(op.output) + index * space.attended_pitch + head * space.head_size;
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i) {
    if (i * 32 + lane < space.head_size) to[i * 32 + lane] = output[i] / sum;
  }
}

}  // namespace

void launch_fp32_attention(const PrefillContext& context, const AttentionOp& op, const Pass& pass) {
  const dim3 grid(pass.row_count, context.space.heads);
  fp32_attention<<<grid, 32, 0, context.stream>>>(op, context.space, pass.rows);
}

}  // namespace warpfuse::cuda
