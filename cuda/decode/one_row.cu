// Decode for one row: a CTA per multiprocessor, with an epilogue warp as its helper.
#include "cuda/decode/kernel.cuh"
#include "cuda/decode/one_row_linear.cuh"

namespace warpfuse::cuda {
namespace {

template <class T, unsigned kFeatures>
__global__ void __launch_bounds__(one_row_registers(kFeatures).threads(), 1)
    decode_one_row(const __grid_constant__ DecodeArguments arguments) {
  const Mailboxes& mailboxes = arguments.mailboxes;
  const auto work = [&]() WARPFUSE_INLINE {
    const int set = claim_mailboxes(mailboxes);
    empty_mailboxes<kWorkerThreads>(mailboxes, 1 - set);
    OneRowWorker worker(arguments);
    run_ops<T, kFeatures>(worker, mailboxes.sets[set].ops, arguments.op_count);
  };
  run_warps<Form::kOneRow, one_row_registers(kFeatures)>(arguments, work, [&] {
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
