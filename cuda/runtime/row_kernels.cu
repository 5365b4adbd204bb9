#include "cuda/runtime/row_kernels.h"

#include "cuda/common/handles.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/norm.cuh"
#include "cuda/common/ptx/shared.cuh"
#include "cuda/common/row_ops.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kRowThreads = kNormThreads;

template <class T>
__global__ void embed(const __grid_constant__ EmbedOp op, const Row* rows) {
  KernelBoundary handoff;
  for (int column = threadIdx.x * 4; column < op.pitch(); column += kRowThreads * 4) {
    embed_quad<T, std::is_same_v<T, float> ? 0U : kAllStored>(op, rows[blockIdx.x], column,
                                                              handoff);
  }
}

__global__ void gather(const __grid_constant__ GatherOp op) {
  KernelBoundary handoff;
  for (int word = threadIdx.x; word < op.words; word += kRowThreads) {
    gather_word(op, blockIdx.x, word, handoff);
  }
}

template <class T, int kQuads>
__global__ void normalise(const __grid_constant__ LinearOp op, const Row* rows) {
  __shared__ float2 warp_sums[kNormWarps];
  T* normed = static_cast<T*>(op.normed) + widening_multiply(blockIdx.x, op.matrix.padded_inputs());
  KernelBoundary handoff;
  grid_dependency_sync();
  RowNorm<kQuads>(op).template apply<ptx::NamedBarrier<0, kRowThreads>>(rows[blockIdx.x].residual,
                                                                        normed, warp_sums, handoff);
}

template <class T>
__global__ void __launch_bounds__(kRowThreads) add_norm(const __grid_constant__ AddNormOp op) {
  __shared__ float2 warp_sums[2][kNormWarps];
  T* normed = static_cast<T*>(op.normed) + widening_multiply(blockIdx.x, op.pitch);
  KernelBoundary handoff;
  grid_dependency_sync();
  add_and_norm<ptx::NamedBarrier<0, kRowThreads>>(
      op, blockIdx.x, /*sends=*/true, warp_sums, handoff,
      [&](int column, float4 values) { store_quad(normed + column, values); });
}

template <class T, int kChunks>
__global__ void norm_heads(const __grid_constant__ NormHeadsOp op, const Pass pass) {
  const unsigned item = (blockIdx.x * kRowThreads + threadIdx.x) / 32;
  const int row = item / op.target.heads;
  KernelBoundary handoff;
  grid_dependency_sync();
  if (row < pass.row_count)
    norm_head<T, kChunks>(op, row, pass.rows[row], item % op.target.heads, handoff);
}

template <class T>
__global__ void apply_output_gates(const __grid_constant__ AttentionOp op) {
  const T* gates = static_cast<const T*>(op.queries) +
                   widening_multiply(blockIdx.x, op.query_pitch) + op.first_gate;
  T* results = static_cast<T*>(op.output) + widening_multiply(blockIdx.x, op.output_pitch);
  const auto load = [](const T* from) {
    return unpack_pair<T>(__ldcg(reinterpret_cast<const Pair<T>*>(from)));
  };
  grid_dependency_sync();
#pragma unroll 4
  for (int column = 2 * threadIdx.x; column < op.heads * op.head_size; column += 2 * kRowThreads) {
    const float2 gate = load(gates + column), result = load(results + column);
    store_pair(results + column, result.x * gate.x, result.y * gate.y);
  }
}

__global__ void cap_logits(float4* logits, size_t quads, float cap) {
  const size_t index = widening_multiply(blockIdx.x, kRowThreads) + threadIdx.x;
  const auto capped = [&](float logit) {
    return isfinite(logit) ? cap * tanhf(logit / cap) : logit;
  };
  grid_dependency_sync();
  if (index >= quads) return;
  const auto [x, y, z, w] = logits[index];
  logits[index] = {capped(x), capped(y), capped(z), capped(w)};
}

__global__ void map_logits(const __grid_constant__ LogitMap map) {
  const int token = blockIdx.x * kRowThreads + threadIdx.x;
  if (token >= map.vocab_size) return;
  const int index = map.logit_of[token];
  map.mapped[widening_multiply(blockIdx.y, map.mapped_pitch) + token] =
      index < 0 ? kAbsentLogit : map.logits[widening_multiply(blockIdx.y, map.pitch) + index];
}

__global__ void copy_listed_rows(const RowTransfer transfer, int pitch, const RowCopy* copies) {
  const int column = blockIdx.y * kRowThreads + threadIdx.x;
  auto [row, exchange_row, slot] = copies[blockIdx.x];
  if (column >= pitch) return;
  if (transfer.misses != nullptr) exchange_row -= transfer.misses[slot];
  uint4& own = static_cast<uint4*>(transfer.buffer.data)[widening_multiply(row, pitch) + column];
  uint4& shared =
      reinterpret_cast<uint4*>(transfer.exchange)[widening_multiply(exchange_row, pitch) + column];
  transfer.imports ? own = shared : shared = own;
}

// The fence is for the kernels that read their rows before they wait for the prior grid.
__global__ void roll_back_rows(Row* to, const Row* rows, int count, const int32_t* misses) {
  const int index = blockIdx.x * kRowThreads + threadIdx.x;
  if (index < count) to[index] = rolled_back(rows[index], misses);
  __threadfence();
}

struct KeptRows {
  int count;
  int rows[kDecodeRows];  // ascending
};

// A thread has one column to itself, so the rows can move in place.
__global__ void keep_rows(const __grid_constant__ KeptRows kept, uint4* data, int pitch) {
  const int column = blockIdx.x * kRowThreads + threadIdx.x;
  grid_dependency_sync();
  for (int row = 0; row < kept.count && column < pitch; ++row) {
    data[row * pitch + column] = data[widening_multiply(kept.rows[row], pitch) + column];
  }
}

}  // namespace

void prepare_row_kernels(const PassContext& context) {
  load_kernel(gather), load_kernel(cap_logits), load_kernel(keep_rows);
  load_kernel(map_logits), load_kernel(copy_listed_rows), load_kernel(roll_back_rows);
  with_type(context.dtype, [&]<class T>() {
    load_kernel(embed<T>), load_kernel(add_norm<T>), load_kernel(apply_output_gates<T>);
    for (int width = kBlockColumns; width <= kMaxHiddenSize; width *= 2) {
      with_norm_width(width, [&]<int kQuads>() { load_kernel(normalise<T, kQuads>); });
      with_head_chunks(width, [&]<int kChunks>() { load_kernel(norm_heads<T, kChunks>); });
    }
  });
}

// A pass starts with this plain launch. So no later kernel, however early it starts, can overlap
// the pass before and see an old cache or state.
void RowOpLauncher::operator()(const EmbedOp& op) const {
  with_type(context.dtype, [&]<class T>() {
    embed<T><<<pass.row_count, kRowThreads, 0, context.stream>>>(op, pass.rows);
  });
}

void RowOpLauncher::operator()(const GatherOp& op) const {
  gather<<<pass.row_count, kRowThreads, 0, context.stream>>>(op);
}

void launch_norm(const PassContext& context, const LinearOp& op, const Pass& pass) {
  with_type(context.dtype, [&]<class T>() {
    with_norm_width(op.matrix.padded_inputs(), [&]<int kQuads>() {
      launch_dependent(context, normalise<T, kQuads>, {pass.row_count, kRowThreads}, op, pass.rows);
    });
  });
}

void RowOpLauncher::operator()(const AddNormOp& op) const {
  with_type(context.dtype, [&]<class T>() {
    launch_dependent(context, add_norm<T>, {pass.row_count, kRowThreads}, op);
  });
}

void RowOpLauncher::operator()(const NormHeadsOp& op) const {
  const int ctas = ceil_div(pass.row_count * op.target.heads, kRowThreads / 32);
  with_type(context.dtype, [&]<class T>() {
    with_head_chunks(op.target.head_size, [&]<int kChunks>() {
      launch_dependent(context, norm_heads<T, kChunks>, {ctas, kRowThreads}, op, pass);
    });
  });
}

void launch_output_gates(const PassContext& context, const AttentionOp& op, const Pass& pass) {
  with_type(context.dtype, [&]<class T>() {
    launch_dependent(context, apply_output_gates<T>, {pass.row_count, kRowThreads}, op);
  });
}

void launch_cap_logits(const LaunchContext& context, float* logits, size_t count, float cap) {
  const auto ctas = static_cast<int>(ceil_div<size_t>(count / 4, kRowThreads));
  launch_dependent(context, cap_logits, {ctas, kRowThreads}, reinterpret_cast<float4*>(logits),
                   count / 4, cap);
}

void launch_map_logits(const LaunchContext& context, const LogitMap& map, int rows) {
  const dim3 grid(ceil_div(map.vocab_size, kRowThreads), rows);
  map_logits<<<grid, kRowThreads, 0, context.stream>>>(map);
}

void launch_copy_rows(const LaunchContext& context, const RowTransfer& transfer,
                      std::span<const RowCopy> copies) {
  if (copies.empty()) return;
  const int pitch = static_cast<int>(transfer.buffer.row_bytes / sizeof(uint4));
  const dim3 grid(copies.size(), ceil_div(pitch, kRowThreads));
  copy_listed_rows<<<grid, kRowThreads, 0, context.stream>>>(transfer, pitch, copies.data());
}

void send_rows(const LaunchContext& context, Row* to, std::span<const Row> rows,
               const int32_t* misses) {
  if (misses == nullptr) return send(to, rows.data(), rows.size(), context.stream);
  const auto count = static_cast<int>(rows.size());
  roll_back_rows<<<ceil_div(count, kRowThreads), kRowThreads, 0, context.stream>>>(to, rows.data(),
                                                                                   count, misses);
}

void launch_keep_rows(const PassContext& context, RowBuffer buffer, std::span<const Row> rows) {
  KeptRows kept{};
  for (const Row& row : rows) kept.rows[kept.count++] = row.residual;
  const int pitch = static_cast<int>(buffer.row_bytes / sizeof(uint4));
  launch_dependent(context, keep_rows, {ceil_div(pitch, kRowThreads), kRowThreads}, kept,
                   static_cast<uint4*>(buffer.data), pitch);
}

}  // namespace warpfuse::cuda
