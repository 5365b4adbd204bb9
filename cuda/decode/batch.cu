// Decode for any range of ops and up to kDecodeRows rows: a CTA per multiprocessor, with the grid
// barrier's warp as its helper.
#include "cuda/decode/batch_linear.cuh"
#include "cuda/decode/kernel.cuh"

namespace warpfuse::cuda {
namespace {

template <class T, unsigned kFeatures, int kRowTiles>
__global__ void __launch_bounds__(kBatchRegisters.threads(), 1)
    decode_batch(const __grid_constant__ DecodeArguments arguments) {
  const auto work = [&]() WARPFUSE_INLINE {
    BatchWorker<kRowTiles> worker(arguments);
    run_ops<T, kFeatures>(worker, arguments.ops, arguments.op_count);
    worker.handoff.finish();
  };
  run_warps<BatchWorker<kRowTiles>::kOneRow, kBatchRegisters>(
      arguments, work, [&] { run_barrier_warp(arguments.arrivals); });
}

}  // namespace

const void* batch_kernel(DType dtype, size_t feature_set, int rows) {
  void (*kernel)(DecodeArguments) = nullptr;
  with_16_bit_type(dtype, [&]<class T>() {
    with_feature_set(feature_set, [&]<unsigned kFeatures>() {
      kernel = rows <= kMmaRows ? decode_batch<T, kFeatures, 1>
                                : decode_batch<T, kFeatures, kDecodeRows / kMmaRows>;
    });
  });
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace warpfuse::cuda
