// The two ends of a mixture of experts: rows go out to their experts' lists, and results come back.
#include "cuda/common/launch.cuh"
#include "cuda/common/norm.cuh"
#include "cuda/common/partial_sums.cuh"
#include "cuda/common/ptx/shared.cuh"
#include "cuda/experts/epilogue.cuh"
#include "cuda/experts/experts.h"
#include "cuda/experts/top_k.cuh"
#include "cuda/experts/work_items.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kRouteThreads = kNormThreads + 32;
constexpr int kSumThreads = 128;
constexpr int kRowSumThreads = 2 * kNormThreads;

// By the CTA's first kNormThreads threads.
template <class T>
__device__ __forceinline__ void norm_own_row(const NormWeights& norm, const void* input,
                                             void* normed, int pitch) {
  __shared__ float2 warp_sums[kNormWarps];
  KernelBoundary handoff;
  with_norm_width(pitch, [&]<int kQuads>() {
    RowNorm<kQuads>(norm, input, pitch)
        .template apply<ptx::NamedBarrier<1, kNormThreads>>(
            blockIdx.x, static_cast<T*>(normed) + widening_multiply(blockIdx.x, pitch), warp_sums,
            handoff);
  });
}

// A CTA takes a row. Its last warp routes it, while the others norm it. The row's places in the
// lists depend on the other rows, but no result depends on those places.
template <class T>
__global__ void __launch_bounds__(kRouteThreads)
    route_rows(const __grid_constant__ RouteOp op, const __grid_constant__ PartialSums logits,
               const ExpertLists lists) {
  grid_dependency_sync();
  if (threadIdx.x < kNormThreads)
    return norm_own_row<T>(op.norm, op.input, op.normed, op.input_pitch);

  const int row = blockIdx.x;
  const SplitKHandoff handoff(logits, row, op.logits + widening_multiply(row, op.pitch));
  op.output[row * kRowChoices + lane_index()] = route_row(op, row, handoff, [&](int expert) {
    if (lane_index() >= op.chosen) return;
    const int place = atomicAdd(lists.counts + expert, 1);
    lists.choices[expert * lists.capacity + place] = row * op.chosen + lane_index();
  });
}

__device__ __forceinline__ void empty_lists(const ExpertProduct& product) {
  for (int expert = threadIdx.x; blockIdx.x == 0 && expert < product.op.experts;
       expert += blockDim.x)
    product.lists.counts[expert] = 0;
}

// A whole warp calls it, for one row.
__device__ __forceinline__ void add_up_pair(const ExpertProduct& product, int row, int pair) {
  // The loads come first, so that they overlap
  const ExpertsOp& op = product.op;
  const float2* first =
      product.results + widening_multiply(row * op.chosen.value, op.pairs()) + pair;
  float2 parts[kMaxChosenExperts];
#pragma unroll
  for (int rank = 0; rank < kMaxChosenExperts; ++rank)
    parts[rank] = ptx::load_if<float2>(rank < op.chosen.value, first + rank * op.pairs());
  const auto own = ptx::load_if<Choice>(true, op.routing + row * kRowChoices + lane_index());

  KernelBoundary handoff;
  SumOfExperts sum(op, own, pair, widening_multiply(row, op.pairs()) + pair, handoff);
#pragma unroll
  for (int rank = 0; rank < kMaxChosenExperts && rank < op.chosen.value; ++rank)
    sum.add(rank, parts[rank]);
  sum.finish(handoff);
}

// A thread takes one pair of one row.
__global__ void __launch_bounds__(kSumThreads)
    add_up_experts(const __grid_constant__ ExpertProduct product, const int row_count) {
  const unsigned place = blockIdx.x * kSumThreads + threadIdx.x;
  const int row = place / product.op.pairs();
  grid_dependency_sync();
  empty_lists(product);
  if (row < row_count) add_up_pair(product, row, place % product.op.pairs());
}

// With the norm of the Linear that reads the result. A CTA takes a row.
template <class T>
__global__ void __launch_bounds__(kRowSumThreads)
    add_up_experts_and_norm(const __grid_constant__ ExpertProduct product,
                            const __grid_constant__ LinearOp reader) {
  grid_dependency_sync();
  empty_lists(product);
  for (int pair = threadIdx.x; pair < product.op.pairs(); pair += kRowSumThreads)
    add_up_pair(product, blockIdx.x, pair);
  __syncthreads();
  if (threadIdx.x < kNormThreads)
    norm_own_row<T>(reader.norm, reader.input, reader.normed, reader.matrix.padded_inputs());
}

}  // namespace

void prepare_routing(const PassContext& context) {
  load_kernel(add_up_experts);
  with_16_bit_type(context.dtype, [&]<class T>() {
    load_kernel(route_rows<T>), load_kernel(add_up_experts_and_norm<T>);
  });
}

void launch_route(const PassContext& context, const RouteOp& op, const PartialSums& logits) {
  with_type(context.dtype, [&]<class T>() {
    launch_dependent(context, route_rows<T>, {logits.row_count, kRouteThreads}, op, logits,
                     context.expert_lists);
  });
}

void launch_sum_of_experts(const PassContext& context, const ExpertsOp& op, const Pass& pass) {
  launch_dependent(context, add_up_experts,
                   {ceil_div(pass.row_count * op.pairs(), kSumThreads), kSumThreads},
                   ExpertProduct(context, op), pass.row_count);
}

void launch_sum_of_experts(const PassContext& context, const ExpertsOp& op, const LinearOp& reader,
                           const Pass& pass) {
  with_16_bit_type(context.dtype, [&]<class T>() {
    launch_dependent(context, add_up_experts_and_norm<T>, {pass.row_count, kRowSumThreads},
                     ExpertProduct(context, op), reader);
  });
}

}  // namespace warpfuse::cuda
