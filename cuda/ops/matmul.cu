// A LinearCall in true FP32.
#include "cuda/gemm/fp32_gemm.cuh"
#include "cuda/ops/kernels.h"
#include "cuda/ops/linear_arguments.cuh"

namespace warpfuse::cuda {
namespace {

// Weights in the caller's FP32 array, and no more than a bias.
struct PlainProblem {
  template <class Tile>
  using Loader = StridedLoader<Tile, Tile::kColumns>;

  TensorView x, weights, bias;
  ops::Target y;

  WARPFUSE_HOST_DEVICE int outputs() const { return weights.rows; }

  __device__ __forceinline__ auto epilogue(int output) const {
    const int count = outputs() - output;
    const bool whole = count >= 4 && is_aligned(y.data, 4 * y.row_stride);
    const auto shift = [&](int i) { return element_or(bias, output + i, 0); };
    const float4 shifts{shift(0), shift(1), shift(2), shift(3)};
    return [=, this](int row, const float* sums, float /*squares*/) WARPFUSE_INLINE {
      float* to = reinterpret_cast<float*>(y.data) + row * y.row_stride + output;
      const float results[] = {sums[0] + shifts.x, sums[1] + shifts.y, sums[2] + shifts.z,
                               sums[3] + shifts.w};
      if (whole) store_quad(to, {results[0], results[1], results[2], results[3]});
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (!whole && i < count) to[i] = results[i];
      }
    };
  }
};

// A packed matrix of any format, with the norm's gain folded in.
struct FusedWeights : LinearArguments {
  __device__ float operator()(int output, int input) const {
    return input < matrix.inputs
               ? weight_at(matrix, output, input) * element_or(norm.gain, input, 1)
               : 0;
  }
};

struct FusedProblem {
  template <class Tile>
  using Loader = ElementLoader<Tile, FusedWeights>;

  TensorView x;
  FusedWeights weights;

  WARPFUSE_HOST_DEVICE int outputs() const { return weights.matrix.outputs; }

  __device__ auto epilogue(int output) const {
    return [this, output](int row, const float* sums, float squares) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights.finish<float>(row, output + i, sums[i], squares,
                              element_or(weights.bias, output + i, 0));
      }
    };
  }
};

template <class Tile>
void launch(const OpsContext& context, const ops::LinearCall& call, const TensorView& weights) {
  launch_fp32_problem<Tile>(context, PlainProblem{call.x, weights, call.bias, call.y});
}

template <class Tile>
constexpr MatmulTile kTile{Tile::kRows, Tile::kColumns, launch<Tile>};

}  // namespace

std::span<const MatmulTile> matmul_tiles() {
  static constexpr MatmulTile kTiles[] = {kTile<Fp32Tile<4, 2, 2, 2, 16, 3>>,
                                          kTile<Fp32Tile<2, 2, 2, 2, 16, 4>>, kTile<SmallFp32Tile>};
  return kTiles;
}

void launch_fused_fp32(const OpsContext& context, const ops::LinearCall& call,
                       const DeviceMatrix& matrix) {
  launch_fp32_problem<SmallFp32Tile>(context,
                                     FusedProblem{call.x, {LinearArguments::of(call, matrix)}});
}

}  // namespace warpfuse::cuda
