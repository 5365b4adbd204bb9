#include "cuda/runtime/row_kernels.h"

#include "cuda/common/launch.cuh"
#include "cuda/common/norm.cuh"
#include "cuda/common/ptx/shared.cuh"
#include "cuda/common/row_ops.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kThreads = kNormThreads;

template <class T>
__global__ void embed(const __grid_constant__ EmbedOp op, const Row* rows) {
  KernelBoundary handoff;
  for (int column = threadIdx.x * 4; column < op.pitch(); column += kThreads * 4) {
    embed_quad<T>(op, rows[blockIdx.x], column, handoff);
  }
}

__global__ void gather(const __grid_constant__ GatherOp op) {
  KernelBoundary handoff;
  for (int word = threadIdx.x; word < op.words; word += kThreads) {
    gather_word(op, blockIdx.x, word, handoff);
  }
}

template <class T, int kQuads>
__global__ void normalise(const __grid_constant__ LinearOp op, const Row* rows) {
  __shared__ float2 warp_sums[kNormWarps];
  T* normed = static_cast<T*>(op.normed) + widening_multiply(blockIdx.x, op.matrix.padded_inputs());
  KernelBoundary handoff;
  grid_dependency_sync();
  RowNorm<kQuads>(op).template apply<ptx::NamedBarrier<0, kThreads>>(rows[blockIdx.x].residual,
                                                                     normed, warp_sums, handoff);
}

template <class T>
__global__ void norm_heads(const __grid_constant__ NormHeadsOp op, const Pass pass) {
  const unsigned item = (blockIdx.x * kThreads + threadIdx.x) / 32;
  const int row = item / op.target.heads;
  KernelBoundary handoff;
  grid_dependency_sync();
  if (row < pass.row_count) norm_head<T>(op, row, pass.rows[row], item % op.target.heads, handoff);
}

struct KeptRows {
  int count;
  int rows[kDecodeRows];  // ascending
};

// A thread has one column to itself, so the rows can move in place.
__global__ void keep_rows(const __grid_constant__ KeptRows kept, uint4* data, int pitch) {
  const int column = blockIdx.x * kThreads + threadIdx.x;
  grid_dependency_sync();
  for (int row = 0; row < kept.count && column < pitch; ++row) {
    data[row * pitch + column] = data[widening_multiply(kept.rows[row], pitch) + column];
  }
}

}  // namespace

void launch_embed(const PassContext& context, const EmbedOp& op, const Pass& pass) {
  with_type(context.dtype, [&]<class T>() {
    embed<T><<<pass.row_count, kThreads, 0, context.stream>>>(op, pass.rows);
  });
}

void launch_gather(const PassContext& context, const GatherOp& op, const Pass& pass) {
  gather<<<pass.row_count, kThreads, 0, context.stream>>>(op);
}

void launch_norm(const PassContext& context, const LinearOp& op, const Pass& pass) {
  with_type(context.dtype, [&]<class T>() {
    with_norm_width(op.matrix.padded_inputs(), [&]<int kQuads>() {
      launch_dependent(context, normalise<T, kQuads>, {pass.row_count, kThreads}, op, pass.rows);
    });
  });
}

void launch_norm_heads(const PassContext& context, const NormHeadsOp& op, const Pass& pass) {
  const int ctas = ceil_div(pass.row_count * op.target.heads, kThreads / 32);
  with_type(context.dtype, [&]<class T>() {
    launch_dependent(context, norm_heads<T>, {ctas, kThreads}, op, pass);
  });
}

void launch_keep_rows(const PassContext& context, RowBuffer buffer, std::span<const Row> rows) {
  KeptRows kept{};
  for (const Row& row : rows) kept.rows[kept.count++] = row.residual;
  const int pitch = static_cast<int>(buffer.row_bytes / sizeof(uint4));
  launch_dependent(context, keep_rows, {ceil_div(pitch, kThreads), kThreads}, kept,
                   static_cast<uint4*>(buffer.data), pitch);
}

}  // namespace warpfuse::cuda
