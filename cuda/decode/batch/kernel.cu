// Decode for any range of ops and up to kPassRows rows: a CTA per multiprocessor, each of 8 worker
// warps, a loader warp and a courier warp.
#include "cuda/decode/batch/linear.cuh"
#include "cuda/decode/kernels.h"
#include "cuda/decode/loader.cuh"
#include "cuda/decode/walk.cuh"

namespace warpfuse::cuda {
namespace {

template <class T, int kSlabs, int kBands>
__global__ void __launch_bounds__(kBatchThreads, 1)
    decode_batch(const __grid_constant__ DecodeArguments arguments) {
  DecodeShared& shared = set_up_shared_memory(arguments);
  if (threadIdx.x == 0) shared.finished = false;
  __syncthreads();
  if (warp_index() == kWorkerWarps) return run_loader<kBatchGroupTiles>(arguments, shared);
  if (warp_index() == kWorkerWarps + 1) return run_courier(arguments, shared);

  BatchWorker<kBands> worker(arguments, shared);
  walk<T, kSlabs>(worker, arguments.ops, arguments.op_count);
  worker.handoff.dismiss_courier(shared);
}

template <class T, int kSlabs>
auto kernel_for(int rows) {
  return rows <= kBandRows ? decode_batch<T, kSlabs, 1> : decode_batch<T, kSlabs, kPassRows / kBandRows>;
}

}  // namespace

const void* batch_kernel(DType precision, int slabs, int rows) {
  void (*kernel)(DecodeArguments) = nullptr;
  with_16_bit_type(precision, [&]<class T>() {
    kernel = slabs == 1 ? kernel_for<T, 1>(rows) : kernel_for<T, 2>(rows);
  });
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace warpfuse::cuda
