// Attention's backward pass in true FP32. A warp takes one token, and 32 of the other side at a
// time.
#include "cuda/attention/backward_side.cuh"
#include "cuda/attention/fp32_head.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kBackwardWarps = 8;

template <class Heads>
__device__ void find_gradients(const Heads& heads, int sequence, int head, int token) {
  const auto own = [&](const HeadArray& array) { return array.at<float>(sequence, head, token); };
  const auto as_vector = [](const float* base) {
    return [=](int element) { return base + element; };
  };
  const int size = heads.size();
  if (Heads::kQueries) {
    if (lane_index() == 0)
      *own(heads.gradients.deltas) = dot(own(heads.own(1)), as_vector(own(heads.results)), size);
    __syncwarp();
  }

  HeadVector<StridedHeads::kMostChunks> first_gradient(size);
  HeadVector<StridedHeads::kMostChunks> value_gradient(size);
  const Streamed streamed = heads.streamed_past(head, token, token);
  for (int other = streamed.first_head; other < streamed.first_head + streamed.heads; ++other) {
    for (int start = streamed.first; start < streamed.end; start += 32) {
      const int tokens = min(32, streamed.end - start);
      const int lanes_token = min(lane_index(), tokens - 1);
      const auto of_other = [&](const HeadArray& array, int index) {
        return array.at<float>(sequence, other, start + index);
      };
      const auto product = [&](int array) {
        return dot(own(heads.own(array)),
                   as_vector(of_other(heads.streamed_array(array), lanes_token)), size);
      };
      const auto statistic = [&](const HeadArray& array) {
        return *(Heads::kQueries ? own(array) : of_other(array, lanes_token));
      };
      const auto add = [&](auto& to, float weight, int array) {
        to.add(1, weight, tokens,
               [&](int i) { return as_vector(of_other(heads.streamed_array(array), i)); });
      };
      const float weight = expf(fmaf(product(0), heads.scale, -statistic(heads.log_sums)));
      add(first_gradient, weight * (product(1) - statistic(heads.gradients.deltas)), 0);
      if (!Heads::kQueries) add(value_gradient, weight, 1);
    }
  }
  first_gradient.store(own(heads.first_gradient()), heads.scale);
  if (!Heads::kQueries) value_gradient.store(own(heads.gradients.values), 1);
}

template <class Heads>
__global__ void __launch_bounds__(32 * kBackwardWarps)
    fp32_attention_backward(const __grid_constant__ Heads heads) {
  heads.tiles(kBackwardWarps).for_each([&](int sequence, int head, int first) {
    const int token = first + warp_index();
    if (token < heads.own_tokens()) find_gradients(heads, sequence, head, token);
  });
}

}  // namespace

void launch_fp32_attention_backward(const LaunchContext& context, const StridedAttention& call,
                                    const StridedGradients& gradients) {
  for_each_side(call, gradients, [&](const auto& heads) {
    fp32_attention_backward<<<heads.tiles(kBackwardWarps).work_tiles(), 32 * kBackwardWarps, 0,
                              context.stream>>>(heads);
  });
}

}  // namespace warpfuse::cuda
