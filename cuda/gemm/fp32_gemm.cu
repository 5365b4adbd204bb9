// The engine's Linear in true FP32, which exists for validation.
#include "cuda/gemm/fp32_gemm.cuh"

#include "cuda/common/epilogue.cuh"
#include "cuda/gemm/gemm.h"

namespace warpfuse::cuda {
namespace {

struct PackedFloats {
  PackedMatrix matrix;

  __device__ float operator()(int output, int input) const {
    return static_cast<const float*>(matrix.data)[index_in_matrix(output, input, matrix.blocks)];
  }
};

struct LinearProblem {
  template <class Tile>
  using Loader = ElementLoader<Tile, PackedFloats>;

  TensorView x;
  PackedFloats weights;
  LinearOp op;
  const Row* rows;

  WARPFUSE_HOST_DEVICE int outputs() const { return 2 * op.pairs(); }

  __device__ auto epilogue(int output) const {
    return [this, output](int row, const float* sums, float /*squares*/) {
      KernelBoundary handoff;
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const PairEpilogue<float> pair(op, (output + i) / 2);
        pair.finish(pair.prepare(row, rows[row], handoff), {sums[i], sums[i + 1]}, handoff);
      }
    };
  }
};

}  // namespace

void launch_fp32_gemm(const PassContext& context, const LinearOp& op, const Pass& pass) {
  const auto x =
      TensorView::of_floats(op.operand<float>(), pass.row_count, op.matrix.padded_inputs());
  launch_fp32_problem<SmallFp32Tile>(context, LinearProblem{x, {op.matrix}, op, pass.rows});
}

}  // namespace warpfuse::cuda
