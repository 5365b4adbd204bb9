// Decode for one row: a CTA per multiprocessor, with an epilogue warp as its helper.
#include "cuda/decode/kernel.cuh"
#include "cuda/decode/one_row_linear.cuh"

namespace warpfuse::cuda {
namespace {

// Which set this launch uses. The workers and the epilogue warp call it together.
__device__ __forceinline__ int claim_mailboxes(const Mailboxes& mailboxes) {
  if (threadIdx.x == 0) {
    const uint64_t starts = atomicAdd(reinterpret_cast<unsigned long long*>(mailboxes.starts), 1);
    decode_shared().mailbox_set = starts / gridDim.x % 2;
  }
  sync_with_helper(0);
  return decode_shared().mailbox_set;
}

__device__ __forceinline__ void empty_mailboxes(void* words, size_t bytes) {
  for (size_t i = blockIdx.x * kWorkerThreads + threadIdx.x; i < bytes / sizeof(uint4);
       i += gridDim.x * kWorkerThreads) {
    Mailbox::discard(static_cast<uint4*>(words) + i);
  }
}

template <class T, unsigned kFeatures>
__global__ void __launch_bounds__(one_row_registers(kFeatures).threads(), 1)
    decode_one_row(const __grid_constant__ DecodeArguments arguments) {
  const Mailboxes& mailboxes = arguments.mailboxes;
  const auto work = [&]() WARPFUSE_INLINE {
    const int set = claim_mailboxes(mailboxes);
    empty_mailboxes(mailboxes.sets[1 - set].words, mailboxes.set_bytes);
    OneRowWorker worker(arguments);
    run_ops<T, kFeatures>(worker, mailboxes.sets[set].ops, arguments.op_count);
  };
  run_warps<OneRowWorker::kOneRow, one_row_registers(kFeatures)>(arguments, work, [&] {
    run_epilogue_warp<T>(mailboxes.sets[claim_mailboxes(mailboxes)].ops, arguments.op_count);
  });
}

}  // namespace

const void* one_row_kernel(DType dtype, size_t feature_set) {
  void (*kernel)(DecodeArguments) = nullptr;
  with_16_bit_type(dtype, [&]<class T>() {
    with_feature_set(feature_set,
                     [&]<unsigned kFeatures>() { kernel = decode_one_row<T, kFeatures>; });
  });
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace warpfuse::cuda
