// The norms around a Linear as steps of their own, in the forms for several rows.
#pragma once

#include "cuda/common/norm.cuh"
#include "cuda/decode/features.h"
#include "cuda/decode/worker.cuh"

namespace warpfuse::cuda {

// The CTAs share out the rows, so a handoff follows.
template <class T, class Worker>
__device__ __forceinline__ void normalise_rows(Worker& worker, const LinearOp& op) {
  const int pitch = op.matrix.padded_inputs();
  for (int row = worker.cta.rank; row < worker.row_count; row += worker.cta.ctas) {
    with_norm_width(pitch, [&]<int kQuads>() {
      const RowNorm<kQuads> norm(op);
      worker.handoff.wait();
      if (row != worker.cta.rank) WorkerBarrier::sync();
      T* normed = static_cast<T*>(op.normed) + row * pitch;
      norm.template for_each_quad<WorkerBarrier>(
          worker.rows[row].residual, decode_shared().norm_sums[0], worker.handoff,
          [&](int i, float4 values) {
            worker.handoff.send(normed + norm.column(i), make_quad<T>(values));
          });
    });
  }
  worker.handoff.arrive();
}

template <class T, unsigned kFeatures, class Worker>
__device__ __forceinline__ void run_op(Worker& worker, const AddNormOp& op) {
  if constexpr ((kFeatures & kPostNorm) != 0) {
#pragma unroll 1
    for (int row = worker.cta.rank; row < worker.row_count; row += worker.cta.ctas) {
      if (row != worker.cta.rank) WorkerBarrier::sync();
      T* normed = static_cast<T*>(op.normed) + row * op.pitch;
      add_and_norm<WorkerBarrier>(op, row, /*sends=*/true, decode_shared().norm_sums,
                                  worker.handoff, [&](int column, float4 values) {
                                    worker.handoff.send(normed + column, make_quad<T>(values));
                                  });
    }
  }
}

}  // namespace warpfuse::cuda
