// The warps' roles, and the workers' way through the ops, in every form of the kernel.
#pragma once

#include "cuda/common/ptx/wgmma.cuh"
#include "cuda/common/row_ops.cuh"
#include "cuda/decode/attention.cuh"
#include "cuda/decode/loader.cuh"
#include "cuda/decode/recurrence.cuh"

namespace warpfuse::cuda {

__device__ __forceinline__ void set_up_shared_memory(const DecodeArguments& arguments) {
  DecodeShared& shared = decode_shared();
  set_up_ring();
  if (threadIdx.x < arguments.row_count)
    shared.rows[threadIdx.x] = rolled_back(arguments.rows[threadIdx.x], arguments.misses);
  if (threadIdx.x == 0) {
    ptx::mbarrier_init(ptx::shared_address(&shared.finished), kWatchdogWarp);
    ptx::mbarrier_init(ptx::shared_address(&shared.with_helper), kThreadsWithHelper);
    shared.last_barrier_passed = false;
  }
  __syncthreads();
}

// Each warp calls the function of its role: worker, loader or helper. One more is the watchdog.
template <RegisterSplit kRegisters, class Work, class Load, class Help>
__device__ __forceinline__ void run_warps(const DecodeArguments& arguments, Work work, Load load,
                                          Help help) {
  set_up_shared_memory(arguments);
  // The shuffle shows the compiler that a branch on the role keeps warps whole.
  const int role = __shfl_sync(kAllLanes, warp_index(), 0);
  if (role < kWorkerWarps) {
    if constexpr (kRegisters.workers > 0) ptx::setmaxnreg_inc<kRegisters.workers>();
    work();
  } else {
    if constexpr (kRegisters.workers > 0) {
      ptx::setmaxnreg_dec<kRegisters.others>();
      if (role > kWatchdogWarp) return;
    }
    if (role == kWatchdogWarp) return run_watchdog(arguments.spin_limit);
    role == kLoaderWarp ? load() : help();
  }
  dismiss_watchdog();
}

// Each kind of op has a run_op(). Attention and the recurrence have files of their own, and each
// form has its own for a Linear and for the norms around one.

template <class T, unsigned kFeatures, class Worker>
__device__ __forceinline__ void run_op(Worker& worker, const EmbedOp& op) {
  for_each_item(worker, op.pitch() / 4, [&](int row, int quad) {
    embed_quad<T, stored_types(kFeatures)>(op, decode_shared().rows[row], 4 * quad, worker.handoff);
  });
}

template <class T, unsigned kFeatures, class Worker>
__device__ __forceinline__ void run_op(Worker& worker, const GatherOp& op) {
  if constexpr ((kFeatures & kInputOrder) != 0) {
    worker.handoff.wait();
    for_each_item(worker, op.words,
                  [&](int row, int word) { gather_word(op, row, word, worker.handoff); });
  }
}

template <class T, unsigned kFeatures, class Worker>
__device__ __forceinline__ void run_op(Worker& worker, const NormHeadsOp& op) {
  const unsigned heads = op.target.heads;
  worker.handoff.wait();
  for (unsigned item = warp_index() * worker.cta.ctas + worker.cta.rank;
       item < worker.row_count * heads; item += kWorkerWarps * worker.cta.ctas) {
    const int row = item / heads;
    norm_head<T, most_head_chunks(kFeatures)>(op, row, decode_shared().rows[row], item % heads,
                                              worker.handoff);
  }
}

// The epilogue warp routes one row. More rows leave the kernel for both of these ops.
template <class T, unsigned kFeatures, class Worker>
__device__ __forceinline__ void run_op(Worker& /*worker*/, const RouteOp& /*op*/) {
  if constexpr ((kFeatures & kExperts) == 0) __builtin_unreachable();
}

template <class T, unsigned kFeatures, class Worker>
  requires((kFeatures & kExperts) == 0)
__device__ __forceinline__ void run_op(Worker& /*worker*/, const ExpertsOp& /*op*/) {
  __builtin_unreachable();
}

template <class T, unsigned kFeatures, class Worker>
__device__ __forceinline__ void run_ops(Worker& worker, const Op* ops, int op_count) {
  // Each op is copied to shared memory during the one before it, so that reading it costs no time.
  const auto request = [&](int index) {
    // With thread_index(), the source holds no registers between the ops
    if (threadIdx.x < sizeof(Op) / 16 && index < op_count) {
      ptx::cp_async_16(ptx::shared_address(decode_shared().ops + index % 2) + threadIdx.x * 16,
                       reinterpret_cast<const uint4*>(ops + index) + thread_index());
    }
    ptx::cp_async_commit();
  };
  request(0);
  for (int index = 0; index < op_count; ++index) {
    // End the op before. That syncs the workers, which also publishes this op's copy
    ptx::cp_async_wait<0>();
    if (index == 0) {
      WorkerBarrier::sync();
    } else {
      worker.handoff.arrive();
    }
    request(index + 1);

    // Run this one. It waits for its inputs itself, as late as it can
    const Op& op = decode_shared().ops[index % 2];
    worker.cta = CtaRank::of(blockIdx.x, gridDim.x, op.first_cta);
    visit_op(op, [&](const auto& each)
                     WARPFUSE_INLINE { run_op<T, kOnTarget<kFeatures>>(worker, each); });
  }
}

}  // namespace warpfuse::cuda
