// Decode for one row: a CTA per multiprocessor, with an epilogue warp as its helper.
#include "cuda/decode/one_row_linear.cuh"

namespace warpfuse::cuda {
namespace {

template <class T, unsigned kFeatures>
__global__ void __launch_bounds__(one_row_registers(kFeatures).threads(), 1)
    decode_one_row(const __grid_constant__ DecodeArguments arguments) {
  if constexpr (kTargetHas<T>) {
    const Mailboxes& mailboxes = arguments.mailboxes;
    const auto work = [&]() WARPFUSE_INLINE { run_one_row_ops<T, kFeatures>(arguments); };
    const auto load = [&]() WARPFUSE_INLINE { run_loader<Form::kOneRow>(arguments); };
    run_warps<one_row_registers(kFeatures)>(arguments, work, load, [&] {
      int phase = kFirstSumsPhase;
      for_each_op(mailboxes.sets[claim_mailboxes(mailboxes)].ops, arguments.op_count,
                  [&](const Op& op, CtaRank cta) {
                    if (op.kind == OpKind::kLinear) finish_linear<T>(op.linear, cta, phase);
                  });
    });
  }
}

}  // namespace

KernelForm one_row_kernel(DType dtype, unsigned needed) {
  KernelForm form{};
  with_16_bit_type(dtype, [&]<class T>() {
    with_feature_set(needed, [&]<unsigned kFeatures>() {
      form = {reinterpret_cast<const void*>(decode_one_row<T, kFeatures>),
              one_row_registers(kFeatures).threads()};
    });
  });
  return form;
}

}  // namespace warpfuse::cuda
