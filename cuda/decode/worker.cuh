// What a worker thread carries from op to op, and how it waits for the CTA's other warps.
#pragma once

#include "cuda/decode/ring.cuh"

namespace warpfuse::cuda {

// On older GPUs a barrier that is not aligned is a call, which takes registers.
using WorkerBarrier = ptx::NamedBarrier<1, kWorkerThreads, /*kAligned=*/!kCompiledForSm90>;

inline constexpr int kThreadsWithHelper = kWorkerThreads + 32;

// A barrier of the workers and the helper warp, whose `phase` alternates from 0. A second named
// barrier would do, but compute-sanitizer's race checker cannot follow it beside the first.
__device__ __forceinline__ void sync_with_helper(int phase) {
  const uint32_t barrier = ptx::shared_address(&decode_shared().with_helper);
  ptx::mbarrier_arrive(barrier);
  while (!ptx::mbarrier_try_wait(barrier, phase)) {
  }
  __syncwarp();
}

struct WorkerBase {
  __device__ WorkerBase(const RingShape& ring, const Row* rows, int row_count)
      : rows(rows), row_count(row_count), ring(ring) {}

  const Row* const rows;  // in shared memory
  const int row_count;
  RingConsumer ring;
  CtaRank cta;  // in the current op
};

// Calls `visit(row, item)` for a thread's share of `items` in every row.
template <class Visitor>
__device__ __forceinline__ void for_each_item(const WorkerBase& worker, int items, Visitor visit) {
  const int shares = ceil_div(items, kWorkerThreads);
  for (int row = 0, share = worker.cta.rank; row < worker.row_count; ++row, share -= shares) {
#pragma unroll 1
    for (; share < shares; share += worker.cta.ctas) {
      const int item = share * kWorkerThreads + threadIdx.x;
      if (item < items) visit(row, item);
    }
  }
}

}  // namespace warpfuse::cuda
