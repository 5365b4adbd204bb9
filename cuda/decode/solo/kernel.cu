// Decode for one row: a CTA per multiprocessor, with the finisher as its helper.
#include "cuda/decode/kernels.h"
#include "cuda/decode/solo/linear.cuh"
#include "cuda/decode/walk.cuh"

namespace warpfuse::cuda {
namespace {

// Which set this launch uses. The workers and the finisher call it together.
__device__ __forceinline__ int claim_mailboxes(const Mailboxes& mailboxes) {
  if (threadIdx.x == 0) {
    const uint64_t starts = atomicAdd(reinterpret_cast<unsigned long long*>(mailboxes.starts), 1);
    decode_shared().mailbox_set = starts / gridDim.x % 2;
  }
  meet(0);
  return decode_shared().mailbox_set;
}

__device__ __forceinline__ void empty_mailboxes(void* words, size_t bytes) {
  for (size_t i = blockIdx.x * kWorkerThreads + threadIdx.x; i < bytes / sizeof(uint4);
       i += gridDim.x * kWorkerThreads) {
    Mailbox::discard(static_cast<uint4*>(words) + i);
  }
}

// There are no registers to spare for a second kind of cache.
template <class T, int kSlabs, Caches kCaches>
__global__ void __launch_bounds__(kSoloThreads, 1)
    decode_solo(const __grid_constant__ DecodeArguments arguments) {
  const Mailboxes& mailboxes = arguments.mailboxes;
  const auto work = [&]() WARPFUSE_INLINE {
    const int set = claim_mailboxes(mailboxes);
    empty_mailboxes(mailboxes.sets[1 - set].words, mailboxes.set_bytes);
    SoloWorker worker(arguments);
    walk<T, kSlabs, kCaches>(worker, mailboxes.sets[set].ops, arguments.op_count);
  };
  run_warps<SoloWorker::kSolo>(arguments, work, [&] {
    run_finisher<T>(arguments, mailboxes.sets[claim_mailboxes(mailboxes)].ops);
  });
}

template <class T, int kSlabs>
auto kernel_for(bool fp8_cache) {
  return fp8_cache ? decode_solo<T, kSlabs, Caches::kFp8> : decode_solo<T, kSlabs, Caches::k16Bit>;
}

}  // namespace

const void* solo_kernel(DType precision, const CacheLayout& cache) {
  void (*kernel)(DecodeArguments) = nullptr;
  with_16_bit_type(precision, [&]<class T>() {
    kernel = cache.slabs == 1 ? kernel_for<T, 1>(cache.fp8) : kernel_for<T, 2>(cache.fp8);
  });
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace warpfuse::cuda
