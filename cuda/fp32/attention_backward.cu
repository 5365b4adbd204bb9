// Attention's backward pass in true FP32. A warp takes one token, and 32 of the other side at a
// time.
#include "cuda/attention/backward_side.cuh"
#include "cuda/fp32/head_vector.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kWarps = 8;

template <class Heads>
__device__ void find_gradients(const Heads& heads, int sequence, int head, int token) {
  const auto own = [&](const HeadLines& lines) { return lines.at<float>(sequence, head, token); };
  const auto as_line = [](const float* base) {
    return [=](int element) { return base + element; };
  };
  const int size = heads.size();
  if (Heads::kQueries) {
    if (lane_index() == 0)
      *own(heads.gradients.deltas) = dot(own(heads.own(1)), as_line(own(heads.results)), size);
    __syncwarp();
  }

  HeadVector first_gradient(size);
  HeadVector value_gradient(size);
  const Passers passers = heads.passers(head, token, token);
  for (int other = passers.first_head; other < passers.first_head + passers.heads; ++other) {
    for (int start = passers.first; start < passers.end; start += 32) {
      const int tokens = min(32, passers.end - start);
      const int lanes_token = min(lane_index(), tokens - 1);
      const auto passing = [&](const HeadLines& lines, int index) {
        return lines.at<float>(sequence, other, start + index);
      };
      const auto product = [&](int array) {
        return dot(own(heads.own(array)), as_line(passing(heads.passing(array), lanes_token)),
                   size);
      };
      const auto statistic = [&](const HeadLines& lines) {
        return *(Heads::kQueries ? own(lines) : passing(lines, lanes_token));
      };
      const auto add = [&](HeadVector& to, float weight, int array) {
        to.add(1, weight, tokens, [&](int i) { return as_line(passing(heads.passing(array), i)); });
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
__global__ void __launch_bounds__(32 * kWarps)
    fp32_attention_backward(const __grid_constant__ Heads heads) {
  heads.tiles(kWarps).for_each([&](int sequence, int head, int first) {
    const int token = first + warp_index();
    if (token < heads.own_tokens()) find_gradients(heads, sequence, head, token);
  });
}

}  // namespace

void launch_fp32_attention_backward(const LaunchContext& context, const StridedAttention& call,
                                    const StridedGradients& gradients) {
  for_each_side(call, gradients, [&](const auto& heads) {
    fp32_attention_backward<<<heads.tiles(kWarps).pieces(), 32 * kWarps, 0, context.stream>>>(
        heads);
  });
}

}  // namespace warpfuse::cuda
