// The chunked form of the gated delta rule (Yang, Kautz and Hatamizadeh, 2024), with mma.sync.
//
// Within a chunk of 64 rows, let γ_i be the product of the decays up to row i, and D_ij = γ_i / γ_j
// for j ≤ i. With L the strictly lower part of K Kᵀ, the rows' δ are those of U:
//
//     W = D ⊙ (1 + diag(β) L)⁻¹ diag(β)     P = D ⊙ Q Kᵀ
//     U = W (V - diag(γ) K S)               O = diag(γ) Q S + P U
//     S ← γ_last S + Kᵀ diag(γ_last / γ) U
//
// One kernel makes W and P, a second carries S through the chunks, and a third norms and gates O.
// Chunks start at fixed positions, so a row's result does not depend on how its prompt was cut.
#include "cuda/common/launch.cuh"
#include "cuda/recurrence/recurrence.h"
#include "cuda/recurrence/sm80_chunk_inputs.cuh"
#include "cuda/recurrence/sm80_chunk_scan.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kGateThreads = 256;

// The key heads take longest, so they go first.
template <class T>
__global__ void __launch_bounds__(kChunkInputThreads, 2)
    chunk_inputs(const __grid_constant__ ChunkArguments<T> arguments) {
  __shared__ typename ChunkInputs<T>::Shared shared;
  const unsigned chunks = arguments.pass.tile_count * arguments.tile_chunks;
  const unsigned index = blockIdx.x % chunks;
  const QueryTile tile = arguments.pass.tiles[index / arguments.tile_chunks];
  const int start = index % arguments.tile_chunks * kChunkTokens;
  grid_dependency_sync();
  if (start >= tile.rows) return;
  ChunkInputs<T>(arguments, {tile.first_row + start, min(tile.rows - start, kChunkTokens)}, shared)
      .run(blockIdx.x / chunks);
}

template <class T>
__global__ void __launch_bounds__(kScanThreads)
    scan_chunks(const __grid_constant__ ChunkArguments<T> arguments) {
  extern __shared__ __align__(kBlockRowBytes) std::byte memory[];
  const unsigned heads = arguments.op.shape.value_heads;
  const unsigned item = blockIdx.x / kScanCtas;
  const Row& first = arguments.pass.rows[arguments.pass.tiles[item / heads].first_row];
  if (first.position > first.first_fresh) return;
  ChunkScan<T> scan(arguments, item / heads, item % heads, blockIdx.x % kScanCtas,
                    *reinterpret_cast<typename ChunkScan<T>::Shared*>(memory));
  grid_dependency_sync();
  threadIdx.x < kScanWorkers ? scan.consume() : scan.produce();
}

// A thread takes eight outputs. The query's scale has waited until here, so that it costs FP16 no
// range.
template <class T>
__global__ void __launch_bounds__(kGateThreads)
    norm_and_gate(const __grid_constant__ ChunkArguments<T> arguments) {
  const RecurrenceOp& op = arguments.op;
  const unsigned item = (blockIdx.x * kGateThreads + threadIdx.x) / kHeadOctets;
  const int row = item / op.shape.value_heads, head = item % op.shape.value_heads;
  const int element = threadIdx.x % kHeadOctets * 8;
  const int column = head * op.shape.value_size + element;
  const bool exists = row < arguments.pass.row_count && element < op.shape.value_size;
  const auto load = [&](const T* from) {
    return exists ? *reinterpret_cast<const Octet<T>*>(from) : Octet<T>{};
  };
  grid_dependency_sync();
  const Octet<T> output = load(arguments.head_of(row, head, 2) + element);
  const Octet<T> z = load(op.z.row<T>(row) + column);

  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) squares = fmaf(output[i], output[i], squares);
  squares = sum_lanes<kHeadOctets>(squares) * op.query_scale * op.query_scale;
  const float scale = op.query_scale * rsqrtf(fmaf(squares, op.norm.inverse_size, op.norm.epsilon));
  if (!exists) return;
  float gain[8];
  memcpy(gain, __builtin_assume_aligned(op.norm.gain + element, 16), sizeof gain);
  T* to = static_cast<T*>(op.output) + widening_multiply(row, op.output_pitch) + column;
  *reinterpret_cast<Octet<T>*>(to) = Octet<T>::of(
      [&](int i) { return output[i] * scale * gain[i] * gate_by_sigmoid<T>(z[i], z[i]); });
}

template <class T>
ChunkArguments<T> arguments_of(const PassContext& context, const RecurrenceOp& op,
                               const Pass& pass) {
  const size_t rows = pass.row_count, heads = op.shape.value_heads;
  T* const first = static_cast<T*>(context.chunk_scratch);
  T* const triangles = first + rows * (2 * op.shape.key_heads + heads) * kDeltaSize;
  return {.op = op,
          .pass = pass,
          .tile_chunks = context.query_tile_rows() / kChunkTokens,
          .heads = first,
          .triangles = triangles,
          .decays = reinterpret_cast<Decays*>(triangles + rows * heads * 2 * kChunkTokens)};
}

}  // namespace

void prepare_chunked_delta_rule(const PassContext& context) {
  with_16_bit_type(context.dtype, [&]<class T>() {
    load_kernel(chunk_inputs<T>);
    allow_shared_memory(reinterpret_cast<const void*>(scan_chunks<T>),
                        sizeof(typename ChunkScan<T>::Shared));
    load_kernel(norm_and_gate<T>);
  });
}

void launch_chunked_delta_rule(const PassContext& context, const RecurrenceOp& op,
                               const Pass& pass) {
  with_16_bit_type(context.dtype, [&]<class T>() {
    const ChunkArguments<T> arguments = arguments_of<T>(context, op, pass);
    const int heads = op.shape.value_heads;
    const int items = op.shape.key_heads + ceil_div(heads, 2);
    launch_dependent(context, chunk_inputs<T>,
                     {pass.tile_count * arguments.tile_chunks * items, kChunkInputThreads},
                     arguments);
    launch_dependent(
        context, scan_chunks<T>,
        {pass.tile_count * heads * kScanCtas, kScanThreads, sizeof(typename ChunkScan<T>::Shared)},
        arguments);
    launch_dependent(context, norm_and_gate<T>,
                     {ceil_div(pass.row_count * heads * kHeadOctets, kGateThreads), kGateThreads},
                     arguments);
  });
}

}  // namespace warpfuse::cuda
