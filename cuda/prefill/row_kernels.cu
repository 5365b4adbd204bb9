// The stages that treat each row alone, as kernels of their own.
#include "cuda/pass/kernels.h"
#include "cuda/pass/launch.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/stages/embed.cuh"
#include "cuda/stages/gather.cuh"
#include "cuda/stages/norm.cuh"
#include "cuda/stages/norm_heads.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kThreads = kNormThreads;

template <class T>
__global__ void embed(const __grid_constant__ EmbedOp op, const __grid_constant__ Workspace space,
                      const Row* rows) {
  Settled handoff;
  for (int column = threadIdx.x * 4; column < space.hidden_pitch; column += kThreads * 4) {
    embed_quad<T>(op, space, rows[blockIdx.x], column, handoff);
  }
}

__global__ void gather(const __grid_constant__ GatherOp op) {
  Settled handoff;
  for (int word = threadIdx.x; word < op.words; word += kThreads) {
    gather_word(op, blockIdx.x, word, handoff);
  }
}

template <class T, int kQuads>
__global__ void normalise(const __grid_constant__ LinearOp op,
                          const __grid_constant__ Workspace space, const Row* rows) {
  __shared__ float2 warp_sums[kNormWarps];
  T* normed = static_cast<T*>(space.normed) + static_cast<size_t>(blockIdx.x) * space.hidden_pitch;
  Settled handoff;
  wait_for_earlier_kernels();
  RowNorm<kQuads>(op, space).template apply<ptx::NamedBarrier<0, kThreads>>(
      rows[blockIdx.x].residual, normed, warp_sums, handoff);
}

template <class T>
__global__ void norm_heads(const __grid_constant__ NormHeadsOp op,
                           const __grid_constant__ Workspace space, const Row* rows) {
  const int head = (blockIdx.y * kThreads + threadIdx.x) / 32;
  Settled handoff;
  if (head < space.all_heads())
    norm_head<T>(op, space, blockIdx.x, rows[blockIdx.x], head, handoff);
}

struct KeptRows {
  int count;
  int rows[kPassRows];  // ascending
};

struct Lines {
  uint4* data;
  int pitch;
};

// A thread has one column of one buffer to itself, so the rows can move in place.
__global__ void keep_rows(const __grid_constant__ KeptRows kept, Lines first, Lines second) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const Lines lines = index < first.pitch ? first : second;
  const int column = index < first.pitch ? index : index - first.pitch;
  wait_for_earlier_kernels();
  for (size_t row = 0; row < kept.count && column < lines.pitch; ++row) {
    lines.data[row * lines.pitch + column] =
        lines.data[widening_multiply(kept.rows[row], lines.pitch) + column];
  }
}

}  // namespace

void launch_embed(const PrefillContext& context, const EmbedOp& op, const Pass& pass) {
  with_type(context.precision, [&]<class T>() {
    embed<T><<<pass.row_count, kThreads, 0, context.stream>>>(op, context.space, pass.rows);
  });
}

void launch_gather(const PrefillContext& context, const GatherOp& op, const Pass& pass) {
  gather<<<pass.row_count, kThreads, 0, context.stream>>>(op);
}

void launch_norm(const PrefillContext& context, const LinearOp& op, const Pass& pass) {
  with_type(context.precision, [&]<class T>() {
    with_norm_width(context.space.hidden_pitch, [&]<int kQuads>() {
      launch_early(context, normalise<T, kQuads>, {pass.row_count, kThreads}, op, context.space,
                   pass.rows);
    });
  });
}

void launch_norm_heads(const PrefillContext& context, const NormHeadsOp& op, const Pass& pass) {
  const dim3 grid(pass.row_count, ceil_div(context.space.all_heads(), kThreads / 32));
  with_type(context.precision, [&]<class T>() {
    norm_heads<T><<<grid, kThreads, 0, context.stream>>>(op, context.space, pass.rows);
  });
}

void launch_keep_rows(const PrefillContext& context, const AttentionOp& attention, float* residual,
                      std::span<const Row> rows) {
  KeptRows kept{};
  for (const Row& row : rows) kept.rows[kept.count++] = row.residual;
  const auto lines = [](void* data, size_t bytes) {
    return Lines{static_cast<uint4*>(data), static_cast<int>(bytes / sizeof(uint4))};
  };
  const Lines attended =
      lines(attention.output, context.space.attended_pitch * size_of(context.precision));
  const Lines stream = lines(residual, context.space.hidden_pitch * sizeof(float));
  launch_early(context, keep_rows, {ceil_div(attended.pitch + stream.pitch, kThreads), kThreads},
               kept, attended, stream);
}

}  // namespace warpfuse::cuda
