#include "cuda/runtime/row_kernels.h"

#include "cuda/common/launch.cuh"
#include "cuda/common/norm.cuh"
#include "cuda/common/ptx/shared.cuh"
#include "cuda/common/row_ops.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kThreads = kNormThreads;

template <class T>
__global__ void embed(const __grid_constant__ EmbedOp op, const __grid_constant__ Workspace space,
                      const Row* rows) {
  KernelBoundary handoff;
  for (int column = threadIdx.x * 4; column < op.pitch(); column += kThreads * 4) {
    embed_quad<T>(op, space, rows[blockIdx.x], column, handoff);
  }
}

__global__ void gather(const __grid_constant__ GatherOp op) {
  KernelBoundary handoff;
  for (int word = threadIdx.x; word < op.words; word += kThreads) {
    gather_word(op, blockIdx.x, word, handoff);
  }
}

template <class T, int kQuads>
__global__ void normalise(const __grid_constant__ LinearOp op, T* normed, const Row* rows) {
  __shared__ float2 warp_sums[kNormWarps];
  normed += widening_multiply(blockIdx.x, op.matrix.padded_inputs());
  KernelBoundary handoff;
  grid_dependency_sync();
  RowNorm<kQuads>(op).template apply<ptx::NamedBarrier<0, kThreads>>(rows[blockIdx.x].residual,
                                                                     normed, warp_sums, handoff);
}

template <class T>
__global__ void norm_heads(const __grid_constant__ NormHeadsOp op, const Row* rows) {
  const int head = (blockIdx.y * kThreads + threadIdx.x) / 32;
  KernelBoundary handoff;
  if (head < op.target.heads) norm_head<T>(op, blockIdx.x, rows[blockIdx.x], head, handoff);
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

void launch_embed(const PrefillContext& context, const EmbedOp& op, const Pass& pass) {
  with_type(context.dtype, [&]<class T>() {
    embed<T><<<pass.row_count, kThreads, 0, context.stream>>>(op, context.space, pass.rows);
  });
}

void launch_gather(const PrefillContext& context, const GatherOp& op, const Pass& pass) {
  gather<<<pass.row_count, kThreads, 0, context.stream>>>(op);
}

void launch_norm(const PrefillContext& context, const LinearOp& op, const Pass& pass) {
  with_type(context.dtype, [&]<class T>() {
    with_norm_width(op.matrix.padded_inputs(), [&]<int kQuads>() {
      launch_dependent(context, normalise<T, kQuads>, {pass.row_count, kThreads}, op,
                       static_cast<T*>(context.space.normed), pass.rows);
    });
  });
}

void launch_norm_heads(const PrefillContext& context, const NormHeadsOp& op, const Pass& pass) {
  const dim3 grid(pass.row_count, ceil_div(op.target.heads, kThreads / 32));
  with_type(context.dtype, [&]<class T>() {
    norm_heads<T><<<grid, kThreads, 0, context.stream>>>(op, pass.rows);
  });
}

void launch_keep_rows(const PrefillContext& context, RowBuffer buffer, std::span<const Row> rows) {
  KeptRows kept{};
  for (const Row& row : rows) kept.rows[kept.count++] = row.residual;
  const int pitch = static_cast<int>(buffer.row_bytes / sizeof(uint4));
  launch_dependent(context, keep_rows, {ceil_div(pitch, kThreads), kThreads}, kept,
                   static_cast<uint4*>(buffer.data), pitch);
}

}  // namespace warpfuse::cuda
