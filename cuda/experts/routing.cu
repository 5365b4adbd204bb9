// The two ends of a mixture of experts: rows go out to their experts' lists, and results come back.
#include "cuda/common/launch.cuh"
#include "cuda/experts/epilogue.cuh"
#include "cuda/experts/experts.h"
#include "cuda/experts/top_k.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kRouteWarps = 4;
constexpr int kSumThreads = 128;

// A warp takes a row. Its places in the lists depend on the other rows, but no result depends on
// them.
__global__ void __launch_bounds__(32 * kRouteWarps)
    route_rows(const __grid_constant__ RouteOp op, const ExpertLists lists, const int row_count) {
  const int row = blockIdx.x * kRouteWarps + warp_index();
  grid_dependency_sync();
  if (row >= row_count) return;
  KernelBoundary handoff;
  op.output[row * kRowChoices + lane_index()] = route_row(op, row, handoff, [&](int expert) {
    if (lane_index() >= op.chosen) return;
    const int place = atomicAdd(lists.counts + expert, 1);
    lists.choices[expert * lists.capacity + place] = row * op.chosen + lane_index();
  });
}

// A thread takes one pair of one row.
__global__ void __launch_bounds__(kSumThreads)
    add_up_experts(const __grid_constant__ ExpertsOp op, const float2* results, int* counts,
                   const int row_count) {
  const unsigned place = blockIdx.x * kSumThreads + threadIdx.x;
  const int row = place / op.pairs(), pair = place % op.pairs();
  grid_dependency_sync();
  for (int expert = threadIdx.x; blockIdx.x == 0 && expert < op.experts; expert += kSumThreads)
    counts[expert] = 0;
  if (row >= row_count) return;

  // The loads come first, so that they overlap
  const float2* first = results + widening_multiply(row * op.chosen.value, op.pairs()) + pair;
  float2 parts[kMaxChosenExperts];
#pragma unroll
  for (int rank = 0; rank < kMaxChosenExperts; ++rank)
    parts[rank] = ptx::load_if<float2>(rank < op.chosen.value, first + rank * op.pairs());
  const auto own = ptx::load_if<Choice>(true, op.routing + row * kRowChoices + lane_index());

  KernelBoundary handoff;
  SumOfExperts sum(op, own, pair, place, handoff);
#pragma unroll
  for (int rank = 0; rank < kMaxChosenExperts && rank < op.chosen.value; ++rank)
    sum.add(rank, parts[rank]);
  sum.finish(handoff);
}

}  // namespace

void prepare_routing() { load_kernel(route_rows), load_kernel(add_up_experts); }

void launch_route(const PassContext& context, const RouteOp& op, const Pass& pass) {
  launch_dependent(context, route_rows, {ceil_div(pass.row_count, kRouteWarps), 32 * kRouteWarps},
                   op, context.expert_lists, pass.row_count);
}

void launch_sum_of_experts(const PassContext& context, const ExpertsOp& op, const Pass& pass) {
  launch_dependent(context, add_up_experts,
                   {ceil_div(pass.row_count * op.pairs(), kSumThreads), kSumThreads}, op,
                   context.expert_results, context.expert_lists.counts, pass.row_count);
}

}  // namespace warpfuse::cuda
