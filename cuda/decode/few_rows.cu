// Decode for up to one MMA's rows: a CTA per multiprocessor, with mailboxes between the ops. Its
// helper empties those of the next launch.
#include "cuda/decode/few_rows_linear.cuh"
#include "cuda/decode/kernel.cuh"

namespace warpfuse::cuda {
namespace {

template <class T, unsigned kFeatures>
__global__ void __launch_bounds__(kFewRowsRegisters.threads(), 1)
    decode_few_rows(const __grid_constant__ DecodeArguments arguments) {
  if constexpr (kTargetHas<T>) {
    const Mailboxes& mailboxes = arguments.mailboxes;
    const auto work = [&]() WARPFUSE_INLINE {
      FewRowsWorker worker(arguments);
      run_ops<T, kFeatures>(worker, mailboxes.sets[claim_mailboxes(mailboxes)].ops,
                            arguments.op_count);
    };
    run_warps<kFewRowsRegisters>(
        arguments, work, [&]() WARPFUSE_INLINE { run_loader<Form::kFewRows>(arguments); },
        [&] { empty_mailboxes<32>(mailboxes, 1 - claim_mailboxes(mailboxes)); });
  }
}

}  // namespace

KernelForm few_rows_kernel(DType dtype, unsigned needed) {
  void (*kernel)(DecodeArguments) = nullptr;
  with_16_bit_type(dtype, [&]<class T>() {
    with_feature_set(needed, [&]<unsigned kFeatures>() { kernel = decode_few_rows<T, kFeatures>; });
  });
  return {reinterpret_cast<const void*>(kernel), kFewRowsRegisters.threads()};
}

}  // namespace warpfuse::cuda
