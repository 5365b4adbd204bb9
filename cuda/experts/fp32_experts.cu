// The experts' products in true FP32, for validation. A warp takes a pair of outputs of one choice.
#include "cuda/common/reduce.cuh"
#include "cuda/experts/epilogue.cuh"
#include "cuda/experts/experts.h"
#include "cuda/experts/work_items.cuh"

namespace warpfuse::cuda {
namespace {

// The CTAs along x are the choices, and those along y an expert's tiles.
__global__ void __launch_bounds__(32 * kTilePairs)
    fp32_experts(const __grid_constant__ ExpertProduct product) {
  const ExpertsOp& op = product.op;
  const int choice = blockIdx.x, row = op.chosen.divide(choice);
  const int expert = op.routing[row * kRowChoices + choice - row * op.chosen.value].expert;
  const auto* tile = reinterpret_cast<const float*>(op.tile(expert, blockIdx.y));
  const float* inputs = product.input<float>(choice);

  float2 sums = {0, 0};
  for (int input = lane_index(); input < op.matrix.padded_inputs(); input += 32) {
    const auto weight = [&](int output) {
      return tile[index_in_matrix(2 * warp_index() + output, input, op.matrix.blocks)];
    };
    sums = {fmaf(weight(0), inputs[input], sums.x), fmaf(weight(1), inputs[input], sums.y)};
  }
  sums = {sum_lanes(sums.x), sum_lanes(sums.y)};
  finish_choices<float, 1>(op, product.results, expert, blockIdx.y * kTilePairs + warp_index(),
                           [&](int) { return ChoiceSums{lane_index() == 0, choice, sums}; });
}

}  // namespace

void launch_fp32_experts(const PassContext& context, const ExpertsOp& op, const Pass& pass) {
  const dim3 grid(pass.row_count * op.chosen.value, op.matrix.tiles);
  fp32_experts<<<grid, 32 * kTilePairs, 0, context.stream>>>({context, op});
}

}  // namespace warpfuse::cuda
