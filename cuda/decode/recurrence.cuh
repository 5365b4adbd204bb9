// The delta rule in the persistent kernel. A work item is a value head of one sequence.
#pragma once

#include "cuda/decode/features.h"
#include "cuda/decode/worker.cuh"
#include "cuda/recurrence/delta_head.cuh"

namespace warpfuse::cuda {

static_assert(kDeltaThreads == kWorkerThreads);

template <class T, unsigned kFeatures, class Worker>
__device__ __forceinline__ void run_op(Worker& worker, const RecurrenceOp& op) {
  if constexpr ((kFeatures & kRecurrence) != 0) {
    int head = worker.cta.rank;
#pragma unroll 1
    for (int index = 0; index < worker.row_count; ++index) {
      if (!starts_run(worker.rows[index])) continue;
#pragma unroll 1
      for (; head < op.shape.value_heads; head += worker.cta.ctas) {
        DeltaHead<T, WorkerBarrier, decltype(worker.handoff)>(
            op, head, worker.rows[index], decode_shared().work.delta, worker.handoff)
            .run(worker.rows, index, worker.row_count);
      }
      head -= op.shape.value_heads;
    }
  }
}

}  // namespace warpfuse::cuda
