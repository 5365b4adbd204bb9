// The warps' roles and the workers' walk through the ops, in either form of the kernel.
#pragma once

#include "cuda/decode/attention.cuh"
#include "cuda/decode/kernels.h"
#include "cuda/decode/loader.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/stages/embed.cuh"
#include "cuda/stages/gather.cuh"
#include "cuda/stages/norm_heads.cuh"

namespace warpfuse::cuda {

// The warp's index, in a form that shows the compiler that a branch on it keeps warps whole.
__device__ __forceinline__ int warp_role() { return __shfl_sync(kAllLanes, warp_index(), 0); }

__device__ __forceinline__ void set_up_shared_memory(const DecodeArguments& arguments) {
  DecodeShared& shared = decode_shared();
  if (threadIdx.x < kMaxRingSlots) {
    ptx::mbarrier_init(ptx::shared_address(shared.filled + threadIdx.x), ptx::kBulkCopyArrivals);
    ptx::mbarrier_init(ptx::shared_address(shared.emptied + threadIdx.x), kWorkerThreads);
    ptx::publish_shared();
  }
  if (threadIdx.x < arguments.row_count) shared.rows[threadIdx.x] = arguments.rows[threadIdx.x];
  if (threadIdx.x == 0) {
    ptx::mbarrier_init(ptx::shared_address(&shared.finished), kWatchdogWarp);
    ptx::mbarrier_init(ptx::shared_address(&shared.meeting), kMeetingThreads);
    shared.past_deadline = 0;
    shared.courier_dismissed = false;
  }
  __syncthreads();
}

template <bool kSolo, class Work, class Help>
__device__ __forceinline__ void run_warps(const DecodeArguments& arguments, Work work, Help help) {
  set_up_shared_memory(arguments);
  const int role = warp_role();
  if (role < kWorkerWarps) {
    if constexpr (!kSolo) ptx::grow_registers<216>();
    work();
  } else {
    if constexpr (!kSolo) ptx::shrink_registers<72>();
    if (!kSolo && role > kWatchdogWarp) return;
    if (role == kWatchdogWarp) return run_watchdog(arguments.spin_limit);
    role == kLoaderWarp ? run_loader<kSolo>(arguments) : help();
  }
  dismiss_watchdog();
}

template <class T, class Worker>
__device__ __forceinline__ void run_embed(Worker& worker, const EmbedOp& op) {
  for_each_item(worker, worker.space.hidden_pitch / 4, [&](int row, int quad) {
    embed_quad<T>(op, worker.space, decode_shared().rows[row], 4 * quad, worker.handoff);
  });
}

template <class Worker>
__device__ __forceinline__ void run_gather(Worker& worker, const GatherOp& op) {
  worker.handoff.wait();
  for_each_item(worker, op.words,
                [&](int row, int word) { gather_word(op, row, word, worker.handoff); });
}

template <class T, class Worker>
__device__ __forceinline__ void run_norm_heads(Worker& worker, const NormHeadsOp& op) {
  const unsigned heads = worker.space.all_heads();
  worker.handoff.wait();
  for (unsigned item = warp_index() * worker.turn.ctas + worker.turn.rank;
       item < worker.row_count * heads; item += kWorkerWarps * worker.turn.ctas) {
    const int row = item / heads;
    norm_head<T>(op, worker.space, row, decode_shared().rows[row], item % heads, worker.handoff);
  }
}

// Each op is copied to shared memory during the one before it, so that reading it costs no time.
template <class T, int kSlabs, Caches kCaches, class Worker>
__device__ __forceinline__ void walk(Worker& worker, const Op* ops, int op_count) {
  const auto request = [&](int index) {
    if (threadIdx.x < sizeof(Op) / 16 && index < op_count) {
      ptx::copy_16(ptx::shared_address(decode_shared().ops + index % 2) + threadIdx.x * 16,
                   reinterpret_cast<const uint4*>(ops + index) + threadIdx.x);
    }
    ptx::commit_copies();
  };
  request(0);
  for (int index = 0; index < op_count; ++index) {
    ptx::wait_copies<0>();
    if (index == 0) {
      WorkerBarrier::sync();
    } else {
      worker.handoff.arrive();
    }
    request(index + 1);
    const Op& op = decode_shared().ops[index % 2];
    worker.turn = Turn::of(blockIdx.x, gridDim.x, op.first_cta);
    if (op.kind == OpKind::kLinear) {
      run_linear<T>(worker, op.linear);
    } else if (op.kind == OpKind::kAttention) {
      run_attention<T, kSlabs, kCaches>(worker, op.attention);
    } else if (op.kind == OpKind::kNormHeads) {
      run_norm_heads<T>(worker, op.norm_heads);
    } else if (op.kind == OpKind::kGather) {
      run_gather(worker, op.gather);
    } else {
      run_embed<T>(worker, op.embed);
    }
  }
}

}  // namespace warpfuse::cuda
