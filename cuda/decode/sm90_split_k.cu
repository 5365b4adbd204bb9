// The end of a wide Linear that left partial sums: their reduction, in order, and the epilogue.
#include "cuda/common/epilogue.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/norm.cuh"
#include "cuda/common/partial_sums.cuh"
#include "cuda/common/ptx/shared.cuh"
#include "cuda/common/row_ops.cuh"
#include "cuda/decode/schedule.h"
#include "cuda/decode/wide.h"

namespace warpfuse::cuda {
namespace {

constexpr int kSplitKThreads = kNormThreads;

static_assert(PartialSums::kMostSplits == kWorkerWarps);

// A thread takes one pair of one row.
template <class T>
__global__ void __launch_bounds__(kSplitKThreads)
    reduce_split_k(const __grid_constant__ LinearOp op, const PartialSums partials,
                   const Row* rows) {
  if constexpr (kCompiledForSm90) {
    launch_next_grid();
    const unsigned index = blockIdx.x * kSplitKThreads + threadIdx.x;
    const int row = index / partials.pairs, pair = index % partials.pairs;
    if (row >= partials.row_count) return;
    const PairEpilogue<T> epilogue(op, pair);
    const Row own_row = rows[row];
    KernelBoundary handoff;
    if (reads_aux(op.epilogue)) wait_for_prior_grid();
    const PairTarget target = epilogue.prepare(row, own_row, handoff);
    wait_for_prior_grid();

    float2 parts[kWorkerWarps];
#pragma unroll
    for (int split = 0; split < kWorkerWarps; ++split)
      parts[split] = ptx::load_if<float2>(split < partials.splits, partials.row(split, row) + pair);
    epilogue.finish(target, add_in_order<kWorkerWarps>([&](int i) { return parts[i]; }), handoff);
  }
}

// For Epilogue::kAddResidual, with the norm of the Linear that reads the result. A CTA takes a row.
template <class T, int kQuads>
__global__ void __launch_bounds__(kSplitKThreads, 1)
    reduce_split_k_and_norm(const __grid_constant__ LinearOp op, const PartialSums partials,
                            const __grid_constant__ LinearOp reader) {
  if constexpr (kCompiledForSm90) {
    launch_next_grid();
    __shared__ float2 warp_sums[kNormWarps];
    const RowNorm<kQuads> norm(reader);
    const size_t start = widening_multiply(blockIdx.x, partials.pairs);
    // Without a branch, so that the loads overlap
    const auto load = [&](float4(&to)[kQuads], const float2* row, bool wanted) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i)
        to[i] = ptx::load_if<float4>(wanted && norm.exists(i), row + norm.column(i) / 2);
    };
    float4 x[kQuads] = {}, bias[kQuads], residual[kQuads];
    load(bias, op.bias, op.bias != nullptr);
    wait_for_prior_grid();

    constexpr int kAtOnce = 16 / kQuads < kWorkerWarps ? 16 / kQuads : kWorkerWarps;
    load(residual, op.aux + start, true);
#pragma unroll 1
    for (int first = 0; first < partials.splits; first += kAtOnce) {
      float4 parts[kAtOnce][kQuads];
#pragma unroll
      for (int split = 0; split < kAtOnce; ++split)
        load(parts[split], partials.row(first + split, blockIdx.x),
             first + split < partials.splits);
#pragma unroll
      for (int i = 0; i < kAtOnce * kQuads; ++i)
        x[i % kQuads] = x[i % kQuads] + parts[i / kQuads][i % kQuads];
    }
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      x[i] = residual[i] + (x[i] + bias[i]);
      if (norm.exists(i))
        store_quad(static_cast<float*>(op.output) + 2 * start + norm.column(i), x[i]);
    }
    T* normed = static_cast<T*>(reader.normed) + 2 * start;
    norm.template normalise<ptx::NamedBarrier<0, kSplitKThreads>>(
        x, warp_sums, [&](int i, float4 values) { store_quad(normed + norm.column(i), values); });
  }
}

// For the NormHeadsOp that reads the result. A warp takes one head of one row.
template <class T, int kChunks>
__global__ void __launch_bounds__(kSplitKThreads)
    reduce_split_k_and_norm_heads(const __grid_constant__ NormHeadsOp op,
                                  const __grid_constant__ PartialSums partials, const Row* rows) {
  if constexpr (kCompiledForSm90) {
    const unsigned item = (blockIdx.x * kSplitKThreads + threadIdx.x) / 32;
    const int row = item / op.target.heads;
    grid_dependency_sync();
    if (row >= partials.row_count) return;
    const SplitKHandoff handoff(partials, row, op.input + widening_multiply(row, op.pitch));
    norm_head<T, kChunks>(op, row, rows[row], item % op.target.heads, handoff);
  }
}

auto norm_heads_kernel(DType dtype, const NormHeadsOp& op) {
  void (*kernel)(NormHeadsOp, PartialSums, const Row*) = nullptr;
  with_16_bit_type(dtype, [&]<class T>() {
    with_head_chunks(op.target.head_size,
                     [&]<int kChunks>() { kernel = reduce_split_k_and_norm_heads<T, kChunks>; });
  });
  return kernel;
}

}  // namespace

void prepare_split_k_reductions(const PassContext& context, const LinearOp& op) {
  with_16_bit_type(context.dtype, [&]<class T>() {
    load_kernel(reduce_split_k<T>);
    with_norm_width(op.matrix.padded_inputs(),
                    [&]<int kQuads>() { load_kernel(reduce_split_k_and_norm<T, kQuads>); });
  });
}

void prepare_split_k_reduction(const PassContext& context, const NormHeadsOp& op) {
  load_kernel(norm_heads_kernel(context.dtype, op));
}

void launch_split_k_reduction(const PassContext& context, const PartialSums& partials,
                              const NormHeadsOp& op, const Pass& pass) {
  const int ctas = ceil_div(pass.row_count * op.target.heads, kSplitKThreads / 32);
  launch_dependent(context, norm_heads_kernel(context.dtype, op), {ctas, kSplitKThreads}, op,
                   partials, pass.rows);
}

void launch_split_k_reduction(const PassContext& context, const PartialSums& partials,
                              const LinearOp& op, const Pass& pass) {
  with_16_bit_type(context.dtype, [&]<class T>() {
    launch_dependent(context, reduce_split_k<T>,
                     {ceil_div(pass.row_count * op.pairs(), kSplitKThreads), kSplitKThreads}, op,
                     partials, pass.rows);
  });
}

void launch_split_k_reduction(const PassContext& context, const PartialSums& partials,
                              const LinearOp& op, const LinearOp& reader) {
  with_16_bit_type(context.dtype, [&]<class T>() {
    with_norm_width(reader.matrix.padded_inputs(), [&]<int kQuads>() {
      launch_dependent(context, reduce_split_k_and_norm<T, kQuads>,
                       {partials.row_count, kSplitKThreads}, op, partials, reader);
    });
  });
}

}  // namespace warpfuse::cuda
