// A LinearCall as the fused kernels take it, and what both do with a finished sum.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/ops/any_type.cuh"

namespace warpfuse::cuda {

struct LinearArguments {
  TensorView x;
  ops::Target y;
  DeviceMatrix matrix;
  Norm norm;
  TensorView bias;
  bool activates;
  Activation activation;

  static LinearArguments of(const ops::LinearCall& call, const DeviceMatrix& matrix) {
    return {call.x,
            call.y,
            matrix,
            call.norm,
            call.bias,
            call.activation.has_value(),
            call.activation.value_or(Activation{})};
  }

  __device__ __forceinline__ bool has_norm() const { return norm.kind != NormKind::kNone; }

  // An RMSNorm commutes with the product: `sum` has its gain, and `squares` are those of the row.
  template <class T>
  __device__ __forceinline__ void finish(int row, int output, float sum, float squares,
                                         float shift) const {
    if (row >= x.rows || output >= matrix.outputs) return;
    const float scale = has_norm() ? rsqrtf(squares / matrix.inputs + norm.epsilon) : 1;
    const float value = fmaf(sum, scale, shift);
    reinterpret_cast<T*>(y.data)[row * y.row_stride + output] =
        activates ? activate<T>(activation, value) : value;
  }
};

}  // namespace warpfuse::cuda
