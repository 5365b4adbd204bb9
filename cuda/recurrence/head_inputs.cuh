// The arithmetic on a row's inputs that both forms of the delta rule share.
#pragma once

#include "cuda/common/epilogue.cuh"

namespace warpfuse::cuda {

// `inputs(j)` is that of 3 - j rows ago.
template <class T, class Inputs>
__device__ __forceinline__ float convolve(float4 taps, Inputs inputs) {
  static_assert(kConvolutionTaps == 4);
  const float sum =
      fmaf(taps.w, inputs(3), fmaf(taps.z, inputs(2), fmaf(taps.y, inputs(1), taps.x * inputs(0))));
  return gate_by_sigmoid<T>(sum, sum);
}

struct StepSizes {
  float decay;  // exp(g)
  float beta;

  __device__ __forceinline__ static StepSizes of(DecayWeights weights, float b, float a) {
    const float x = a + weights.dt_bias;
    const float softplus = fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
    return {expf(-weights.rate * softplus), __fdividef(1, 1 + expf(-b))};
  }
};

// Among the convolution's channels, where one of a value head's kHeadChannels is.
struct Channel {
  int index;
  bool exists;  // false in a head's padding

  __device__ __forceinline__ static Channel of(const RecurrenceOp& op, unsigned head,
                                               unsigned padded) {
    const DeltaShape& shape = op.shape;
    const int part = padded / kDeltaSize, element = padded % kDeltaSize;
    if (part == 2)
      return {2 * op.key_channels() + static_cast<int>(head) * shape.value_size + element,
              element < shape.value_size};
    return {part * op.key_channels() + op.group.divide(head) * shape.key_size + element,
            element < shape.key_size};
  }
};

}  // namespace warpfuse::cuda
