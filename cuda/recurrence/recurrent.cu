// The recurrent form of the delta rule, with a CTA for each value head of each sequence.
#include "cuda/common/launch.cuh"
#include "cuda/common/ptx/shared.cuh"
#include "cuda/recurrence/delta_head.cuh"
#include "cuda/recurrence/recurrence.h"

namespace warpfuse::cuda {
namespace {

// Two CTAs share a multiprocessor, so that one's state is on its way while the other works.
template <class T>
__global__ void __launch_bounds__(kDeltaThreads, sizeof(T) == 2 ? 2 : 1)
    recurrent_delta_rule(const __grid_constant__ RecurrenceOp op, const Pass pass) {
  __shared__ DeltaShared shared;
  const unsigned heads = op.shape.value_heads;
  const int index = blockIdx.x / heads;
  launch_next_grid();
  if (!starts_run(pass.rows[index])) return;

  // No kernel of this pass has written the state, so it is fetched before the inputs are ready
  KernelBoundary handoff;
  DeltaHead<T, ptx::NamedBarrier<0, kDeltaThreads>, KernelBoundary> head(
      op, blockIdx.x % heads, pass.rows[index], shared, handoff);
  wait_for_prior_grid();
  head.run(pass.rows, index, pass.row_count);
}

}  // namespace

void prepare_recurrent_delta_rule(const PassContext& context) {
  with_type(context.dtype, [&]<class T>() { load_kernel(recurrent_delta_rule<T>); });
}

void launch_recurrent_delta_rule(const PassContext& context, const RecurrenceOp& op,
                                 const Pass& pass) {
  with_type(context.dtype, [&]<class T>() {
    launch_dependent(context, recurrent_delta_rule<T>,
                     {pass.row_count * op.shape.value_heads, kDeltaThreads}, op, pass);
  });
}

}  // namespace warpfuse::cuda
