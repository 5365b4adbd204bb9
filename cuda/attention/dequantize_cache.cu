// Prompts attend in 16 bits. Each row reads every earlier token, so a cache in FP8 is dequantised
// once for all of them.
#include "cuda/attention/attention.h"
#include "cuda/common/fp8_cache.cuh"
#include "cuda/common/launch.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kDequantizeThreads = 256;

// The CTAs of a sequence's last tile share its head chunks.
template <class T>
__global__ void __launch_bounds__(kDequantizeThreads)
    dequantize_cache(const __grid_constant__ AttentionOp op, const __grid_constant__ Pass pass,
                     T* dequantized) {
  const QueryTile tile = pass.tiles[blockIdx.y];
  const int end = tile.first_row + tile.rows;
  const Row last = pass.rows[end - 1];
  if (end < pass.row_count && pass.rows[end].slot == last.slot) return;

  const int page_chunks = op.layout.page_chunks();
  const int first_chunk = first_visible(last.first_fresh, op.window) / kPageTokens * page_chunks;
  const int end_chunk = (last.position / kPageTokens + 1) * page_chunks;
  for (int chunk = first_chunk + blockIdx.x; chunk < end_chunk; chunk += gridDim.x) {
    const size_t page = op.tables.page(last.slot, chunk / page_chunks);
    const size_t start = chunk % page_chunks * kChunkElements;
    const auto* from = reinterpret_cast<const uint2*>(static_cast<const uint8_t*>(op.cache) +
                                                      page * op.layout.page_pitch + start);
    auto* to =
        reinterpret_cast<uint4*>(dequantized + page * (op.layout.page_pitch / sizeof(T)) + start);
    // The keys' scale is part of the scores' already
    const float scale = chunk / op.layout.head_chunks % 2 == 0 ? 1 : op.value_scale;
    const auto scaled = [&](uint32_t pair) {
      const auto [first, second] = unpack_pair<T>(pair);
      return pack_pair<T>(first * scale, second * scale);
    };
#pragma unroll
    for (int done = 0; done < kChunkElements / 8; done += kDequantizeThreads) {
      const uint4 pairs = dequantize_e4m3x8<T>(__ldg(from + done + threadIdx.x));
      to[done + threadIdx.x] = {scaled(pairs.x), scaled(pairs.y), scaled(pairs.z), scaled(pairs.w)};
    }
  }
}

}  // namespace

void prepare_dequantize_cache(const PassContext& context) {
  with_16_bit_type(context.dtype, [&]<class T>() { load_kernel(dequantize_cache<T>); });
}

void launch_dequantize_cache(const PassContext& context, const AttentionOp& op, const Pass& pass) {
  const dim3 grid(2 * context.multiprocessors, pass.tile_count);
  with_16_bit_type(context.dtype, [&]<class T>() {
    dequantize_cache<T><<<grid, kDequantizeThreads, 0, context.stream>>>(
        op, pass, static_cast<T*>(context.dequantized_cache));
  });
}

}  // namespace warpfuse::cuda
