// Prompts attend in 16 bits. Each row reads every earlier token, so a cache in FP8 is widened once
// for all of them.
#include "cuda/pass/kernels.h"
#include "cuda/stages/fp8_cache.cuh"

namespace warpfuse::cuda {
namespace {

constexpr int kThreads = 256;

// The CTAs of a sequence's last tile share its slabs.
template <class T>
__global__ void __launch_bounds__(kThreads)
    widen_cache(const __grid_constant__ AttentionOp op, const __grid_constant__ Workspace space,
                const __grid_constant__ Pass pass, T* widened) {
  const QueryTile tile = pass.tiles[blockIdx.y];
  const int end = tile.first_row + tile.rows;
  const Row last = pass.rows[end - 1];
  if (end < pass.row_count && pass.rows[end].slot == last.slot) return;

  const int page_slabs = space.cache.page_elements() / kSlabElements;
  const int first_slab = first_visible(last.first_fresh, op.window) / kPageTokens * page_slabs;
  const int end_slab = (last.position / kPageTokens + 1) * page_slabs;
  for (int slab = first_slab + blockIdx.x; slab < end_slab; slab += gridDim.x) {
    const size_t page = space.pages_of(last.slot)[slab / page_slabs];
    const size_t start = (page * page_slabs + slab % page_slabs) * kSlabElements;
    const auto* from =
        reinterpret_cast<const uint2*>(static_cast<const uint8_t*>(op.cache) + start);
    auto* to = reinterpret_cast<uint4*>(widened + start);
#pragma unroll
    for (int sweep = 0; sweep < kSlabElements / 8; sweep += kThreads)
      to[sweep + threadIdx.x] = widen_codes<T>(__ldg(from + sweep + threadIdx.x));
  }
}

}  // namespace

void launch_widen_cache(const PrefillContext& context, const AttentionOp& op, const Pass& pass) {
  const dim3 grid(2 * context.multiprocessors, pass.tile_count);
  with_16_bit_type(context.precision, [&]<class T>() {
    widen_cache<T><<<grid, kThreads, 0, context.stream>>>(op, context.space, pass,
                                                          static_cast<T*>(context.widened_cache));
  });
}

}  // namespace warpfuse::cuda
