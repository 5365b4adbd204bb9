// The end of a wide Linear that left partial sums: their reduction, in order, and the epilogue.
#include "cuda/common/epilogue.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/norm.cuh"
#include "cuda/common/ptx/shared.cuh"
#include "cuda/decode/schedule.h"
#include "cuda/decode/wide.h"

namespace warpfuse::cuda {
namespace {

constexpr int kSplitKThreads = kNormThreads;

struct PartialSums {
  const float2* data;  // [split][row][pair]
  int splits;
  int row_count;
  int pairs;

  __device__ __forceinline__ const float2* row(int split, int index) const {
    return data + widening_multiply(split * row_count + index, pairs);
  }
};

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
    const Row place = rows[row];
    KernelBoundary handoff;
    if (reads_aux(op.epilogue)) wait_for_prior_grid();
    const PairTarget target = epilogue.prepare(row, place, handoff);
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

PartialSums partial_sums_of(const PassContext& context, const LinearOp& op, const Pass& pass) {
  return {context.partial_sums, k_splits(op.matrix), pass.row_count, op.pairs()};
}

}  // namespace

void prepare_split_k_reductions(const PassContext& context, const LinearOp& op) {
  with_16_bit_type(context.dtype, [&]<class T>() {
    load_kernel(reduce_split_k<T>);
    with_norm_width(op.matrix.padded_inputs(),
                    [&]<int kQuads>() { load_kernel(reduce_split_k_and_norm<T, kQuads>); });
  });
}

void launch_split_k_reduction(const PassContext& context, const LinearOp& op, const Pass& pass) {
  with_16_bit_type(context.dtype, [&]<class T>() {
    launch_dependent(context, reduce_split_k<T>,
                     {ceil_div(pass.row_count * op.pairs(), kSplitKThreads), kSplitKThreads}, op,
                     partial_sums_of(context, op, pass), pass.rows);
  });
}

void launch_split_k_reduction(const PassContext& context, const LinearOp& op,
                              const LinearOp& reader, const Pass& pass) {
  with_16_bit_type(context.dtype, [&]<class T>() {
    with_norm_width(reader.matrix.padded_inputs(), [&]<int kQuads>() {
      launch_dependent(context, reduce_split_k_and_norm<T, kQuads>,
                       {pass.row_count, kSplitKThreads}, op, partial_sums_of(context, op, pass),
                       reader);
    });
  });
}

}  // namespace warpfuse::cuda
