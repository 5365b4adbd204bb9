// The recurrent form of the delta rule, with a CTA for each value head of each sequence.
#include "cuda/common/launch.cuh"
#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/ptx/shared.cuh"
#include "cuda/recurrence/delta_head.cuh"
#include "cuda/recurrence/recurrence.h"

namespace warpfuse::cuda {
namespace {

// What a later CTA will read, so that memory stays busy while this one computes.
template <class T>
__device__ __forceinline__ void prefetch_for(unsigned cta, const RecurrenceOp& op,
                                             const Row* rows) {
  const unsigned heads = op.shape.value_heads;
  const Row& row = rows[cta / heads];
  if (!starts_run(row)) return;
  StateBlock<T>& block = op.tables.block<T>(row.slot, kOwnState, op.first_block + cta % heads);
  ptx::bulk_prefetch_to_l2(block.state, sizeof(block.state));
#pragma unroll 1
  for (int position = row.absorbed; position < row.position; ++position)
    ptx::bulk_prefetch_to_l2(&block.inputs_at(position), sizeof(block.kept[0]));
}

// Two CTAs share a multiprocessor, so that one's state is on its way while the other works.
template <class T>
__global__ void __launch_bounds__(kDeltaThreads, sizeof(T) == 2 ? 2 : 1)
    recurrent_delta_rule(const __grid_constant__ RecurrenceOp op, const Pass pass,
                         const int multiprocessors) {
  __shared__ DeltaShared shared;
  const unsigned heads = op.shape.value_heads;
  const int index = blockIdx.x / heads;
  launch_next_grid();
  if (!starts_run(pass.rows[index])) return;

  // No kernel of this pass has written the state, so it is fetched before the inputs are ready
  KernelBoundary handoff;
  DeltaHead<T, ptx::NamedBarrier<0, kDeltaThreads>, KernelBoundary> head(
      op, blockIdx.x % heads, pass.rows[index], shared, handoff);
  if (const unsigned later = blockIdx.x + multiprocessors; threadIdx.x == 0 && later < gridDim.x)
    prefetch_for<T>(later, op, pass.rows);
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
                     {pass.row_count * op.shape.value_heads, kDeltaThreads}, op, pass,
                     context.multiprocessors);
  });
}

}  // namespace warpfuse::cuda
