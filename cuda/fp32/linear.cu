// A Linear in true FP32, for validation: no tensor cores, and each block summed apart for accuracy.
#include "cuda/pass/kernels.h"
#include "cuda/stages/epilogue.cuh"

namespace warpfuse::cuda {
namespace {

// A lane takes a pair of outputs, and a warp takes kWarpRows rows.
constexpr int kThreads = 256;
constexpr int kPairs = 32;
constexpr int kWarpRows = 8;
constexpr int kRows = kThreads / 32 * kWarpRows;
static_assert(kRows == 2 * kPairs, "one loop loads both operands");

__global__ void __launch_bounds__(kThreads)
    fp32_linear(const __grid_constant__ LinearOp op, const __grid_constant__ Workspace space,
                const __grid_constant__ Pass pass) {
  __shared__ float inputs[kRows][kBlockColumns];
  __shared__ float weights[2][kPairs][kBlockColumns + 1];  // padded across banks
  const PackedMatrix& matrix = op.matrix;
  const int pair = lane_index();
  const int warp_row = warp_index() * kWarpRows;
  const int first_row = blockIdx.x * kRows;

  float2 totals[kWarpRows] = {};
  for (int start = 0; start < matrix.padded_inputs(); start += kBlockColumns) {
    __syncthreads();
#pragma unroll
    for (int sweep = 0; sweep < kRows * kBlockColumns / kThreads; ++sweep) {
      const int line = (sweep * kThreads + threadIdx.x) / kBlockColumns;
      const int column = threadIdx.x % kBlockColumns;
      const size_t row = min(first_row + line, pass.row_count - 1);
      const int output = blockIdx.y * 2 * kPairs + line;
      inputs[line][column] =
          space.operand<float>(op)[row * matrix.padded_inputs() + start + column];
      weights[line % 2][line / 2][column] = static_cast<const float*>(
          matrix.data)[index_in_matrix(output, start + column, matrix.blocks)];
    }
    __syncthreads();
    if (first_row + warp_row >= pass.row_count) continue;

    float2 sums[kWarpRows] = {};
#pragma unroll 8
    for (int column = 0; column < kBlockColumns; ++column) {
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i) {
        sums[i].x = fmaf(inputs[warp_row + i][column], weights[0][pair][column], sums[i].x);
        sums[i].y = fmaf(inputs[warp_row + i][column], weights[1][pair][column], sums[i].y);
      }
    }
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i)
      totals[i] = {totals[i].x + sums[i].x, totals[i].y + sums[i].y};
  }

  Settled handoff;
  const PairEpilogue<float> epilogue(op, space, blockIdx.y * kPairs + pair);
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    const int row = first_row + warp_row + i;
    if (row >= pass.row_count) break;
    epilogue.finish(epilogue.prepare(row, pass.rows[row], handoff), totals[i], handoff);
  }
}

}  // namespace

void launch_fp32_linear(const PrefillContext& context, const LinearOp& op, const Pass& pass) {
  const dim3 grid(ceil_div(pass.row_count, kRows), op.pairs() / kPairs);
  fp32_linear<<<grid, kThreads, 0, context.stream>>>(op, context.space, pass);
}

}  // namespace warpfuse::cuda
