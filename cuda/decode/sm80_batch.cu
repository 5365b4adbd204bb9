// Decode for any range of ops and a batch of rows, on GPUs without wgmma: a CTA per
// multiprocessor, with the grid barrier's warp as its helper.
#include "cuda/decode/kernel.cuh"
#include "cuda/decode/sm80_batch_linear.cuh"

namespace warpfuse::cuda {
namespace {

template <class T, unsigned kFeatures>
__global__ void __launch_bounds__(RegisterSplit{}.threads(), 1)
    decode_batch(const __grid_constant__ DecodeArguments arguments) {
  if constexpr (!kCompiledForSm90 && kTargetHas<T>) {
    const auto work = [&]() WARPFUSE_INLINE {
      BatchWorker worker(arguments.ring, decode_shared().rows, arguments.row_count);
      run_ops<T, kFeatures>(worker, arguments.ops, arguments.op_count);
      worker.handoff.finish();
    };
    run_warps<RegisterSplit{}>(
        arguments, work, [&]() WARPFUSE_INLINE { run_loader<Form::kBatch>(arguments); },
        [&] { run_barrier_warp(arguments.arrivals); });
  }
}

}  // namespace

KernelForm sm80_batch_kernel(DType dtype, unsigned needed) {
  void (*kernel)(DecodeArguments) = nullptr;
  with_16_bit_type(dtype, [&]<class T>() {
    with_feature_set(needed, [&]<unsigned kFeatures>() { kernel = decode_batch<T, kFeatures>; });
  });
  return {reinterpret_cast<const void*>(kernel), RegisterSplit{}.threads()};
}

}  // namespace warpfuse::cuda
