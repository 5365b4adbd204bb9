// Decode for any range of ops and up to kPassRows rows: a CTA per multiprocessor, with the courier
// as its helper.
#include "cuda/decode/batch/linear.cuh"
#include "cuda/decode/kernels.h"
#include "cuda/decode/loader.cuh"
#include "cuda/decode/walk.cuh"

namespace warpfuse::cuda {
namespace {

template <class T, int kSlabs, int kBands>
__global__ void __launch_bounds__(kDecodeThreads, 1)
    decode_batch(const __grid_constant__ DecodeArguments arguments) {
  set_up_shared_memory(arguments);
  const int role = warp_role();
  if (role == kWatchdogWarp) return run_watchdog(arguments.spin_limit);
  if (role == kLoaderWarp) {
    run_loader<BatchWorker<kBands>::kSolo>(arguments);
  } else if (role == kHelperWarp) {
    run_courier(arguments.arrivals);
  } else {
    BatchWorker<kBands> worker(arguments);
    walk<T, kSlabs>(worker, arguments.ops, arguments.op_count);
    worker.handoff.dismiss_courier();
  }
  dismiss_watchdog();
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
