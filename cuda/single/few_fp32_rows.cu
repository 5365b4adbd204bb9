// Rows in true FP32 times a packed matrix of any format. A warp takes one output of a few rows.
#include "cuda/single/kernels.h"
#include "cuda/single/linear_arguments.cuh"
#include "cuda/stages/reduce.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kRows = 8;

__global__ void __launch_bounds__(32 * kBlockRows)
    few_fp32_rows(const __grid_constant__ LinearArguments call) {
  const int tiles = call.matrix.packed.tiles;
  const int output = blockIdx.x % tiles * kBlockRows + warp_index();
  const int first_row = blockIdx.x / tiles * kRows;
  const int rows = min(kRows, static_cast<int>(call.x.rows) - first_row);
  const float* x = reinterpret_cast<const float*>(call.x.data) + first_row * call.x.row_stride;

  float sums[kRows] = {};
  float squares[kRows] = {};
#pragma unroll 4
  for (int input = lane_index(); input < call.matrix.inputs; input += 32) {
    const float weight =
        weight_at(call.matrix, output, input) * element_or(call.norm.gain, input, 1);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float value = row < rows ? x[row * call.x.row_stride + input] : 0;
      sums[row] = fmaf(value, weight, sums[row]);
      squares[row] = fmaf(value, value, squares[row]);
    }
  }
  float2 own = {0, 0};
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float2 totals{sum_lanes(sums[row]), sum_lanes(squares[row])};
    if (lane_index() == row) own = totals;
  }
  if (lane_index() >= kRows) return;
  call.finish<float>(first_row + lane_index(), output, own.x, own.y,
                     element_or(call.bias, output, 0));
}

}  // namespace

void launch_few_fp32_rows(const SingleContext& context, const ops::LinearCall& call,
                          const DeviceMatrix& matrix) {
  const int ctas = matrix.packed.tiles * ceil_div<int>(call.x.rows, kRows);
  few_fp32_rows<<<ctas, 32 * kBlockRows, 0, context.stream>>>(LinearArguments::of(call, matrix));
}

}  // namespace warpfuse::cuda
