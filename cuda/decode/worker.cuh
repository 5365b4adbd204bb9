// What a worker thread carries from op to op.
#pragma once

#include "cuda/decode/ring.cuh"

namespace warpfuse::cuda {

using WorkerBarrier = ptx::NamedBarrier<1, kWorkerThreads>;

// The workers and the helper warp meet here, with `parity` 0 and 1 in turn. A second named barrier
// would do, but compute-sanitizer's race checker cannot follow it beside the first.
inline constexpr int kMeetingThreads = kWorkerThreads + 32;

__device__ __forceinline__ void meet(int parity) {
  const uint32_t barrier = ptx::shared_address(&decode_shared().meeting);
  ptx::mbarrier_arrive(barrier);
  while (!ptx::mbarrier_passed(barrier, parity)) {
  }
  __syncwarp();
}

struct WorkerBase {
  __device__ WorkerBase(const DecodeArguments& arguments, int row_count)
      : space(arguments.space), row_count(row_count), ring(arguments.ring) {}

  const Workspace& space;
  const int row_count;
  RingReader ring;
  Turn turn;  // in the current op
};

// Calls `visit(row, item)` for a thread's share of `items` in every row.
template <class Visitor>
__device__ __forceinline__ void for_each_item(const WorkerBase& worker, int items, Visitor visit) {
  const int pieces = ceil_div(items, kWorkerThreads);
  for (int row = 0, piece = worker.turn.rank; row < worker.row_count; ++row, piece -= pieces) {
#pragma unroll 1
    for (; piece < pieces; piece += worker.turn.ctas) {
      const int item = piece * kWorkerThreads + threadIdx.x;
      if (item < items) visit(row, item);
    }
  }
}

}  // namespace warpfuse::cuda
