// Decode for one row: a CTA per multiprocessor, each of 8 worker warps and a loader warp.
#include "cuda/decode/kernels.h"
#include "cuda/decode/loader.cuh"
#include "cuda/decode/solo/linear.cuh"
#include "cuda/decode/walk.cuh"

namespace warpfuse::cuda {
namespace {

// Returns the ops of this launch's set, and empties the other set for the next.
__device__ __forceinline__ const Op* claim_mailboxes(const Mailboxes& mailboxes, DecodeShared& shared) {
  if (threadIdx.x == 0) {
    const uint64_t starts = atomicAdd(reinterpret_cast<unsigned long long*>(mailboxes.starts), 1);
    shared.mailbox_set = starts / gridDim.x % 2;
  }
  WorkerBarrier::sync();
  auto* other = static_cast<uint4*>(mailboxes.sets[1 - shared.mailbox_set].words);
  for (size_t i = blockIdx.x * kWorkerThreads + threadIdx.x; i < mailboxes.set_bytes / sizeof *other;
       i += gridDim.x * kWorkerThreads) {
    Mailbox::discard(other + i);
  }
  return mailboxes.sets[shared.mailbox_set].ops;
}

template <class T, int kSlabs>
__global__ void __launch_bounds__(kSoloThreads, 1)
    decode_solo(const __grid_constant__ DecodeArguments arguments) {
  DecodeShared& shared = set_up_shared_memory(arguments);
  __syncthreads();
  if (warp_index() == kWorkerWarps) return run_loader<1>(arguments, shared);

  SoloWorker worker(arguments, shared);
  walk<T, kSlabs>(worker, claim_mailboxes(arguments.mailboxes, shared), arguments.op_count);
}

}  // namespace

const void* solo_kernel(DType precision, int slabs) {
  void (*kernel)(DecodeArguments) = nullptr;
  with_16_bit_type(precision, [&]<class T>() {
    kernel = slabs == 1 ? decode_solo<T, 1> : decode_solo<T, 2>;
  });
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace warpfuse::cuda
