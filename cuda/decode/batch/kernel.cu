// Decode for any range of ops and up to kPassRows rows: a CTA per multiprocessor, with the courier
// as its helper.
#include "cuda/decode/batch/linear.cuh"
#include "cuda/decode/kernels.h"
#include "cuda/decode/walk.cuh"

namespace warpfuse::cuda {
namespace {

template <class T, int kSlabs, int kBands>
__global__ void __launch_bounds__(kBatchThreads, 1)
    decode_batch(const __grid_constant__ DecodeArguments arguments) {
  const auto work = [&]() WARPFUSE_INLINE {
    BatchWorker<kBands> worker(arguments);
    walk<T, kSlabs, Caches::kBoth>(worker, arguments.ops, arguments.op_count);
    worker.handoff.dismiss_courier();
  };
  run_warps<BatchWorker<kBands>::kSolo>(arguments, work, [&] { run_courier(arguments.arrivals); });
}

template <class T, int kSlabs>
auto kernel_for(int rows) {
  return rows <= kBandRows ? decode_batch<T, kSlabs, 1>
                           : decode_batch<T, kSlabs, kPassRows / kBandRows>;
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
