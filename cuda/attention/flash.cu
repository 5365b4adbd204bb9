// Causal flash attention over the paged cache, for prompts. Keys come in chunks that start at fixed
// positions, and a chunk that a row cannot see leaves it unchanged, so a row's result does not
// depend on how its prompt was cut up.
#include "cuda/attention/tile.cuh"
#include "cuda/handles.h"
#include "cuda/prefill/kernels.h"

namespace warpfuse::cuda {
namespace {

constexpr int kThreads = kQueryTileRows / kBlockRows * 32;
constexpr int kChunkTokens = 64;
constexpr int kChunkBlocks = kChunkTokens / kBlockRows;
constexpr int kPieceBytes = kChunkBlocks * kBlockBytes;  // a chunk of one slab
static_assert(kPageTokens % kChunkTokens == 0);

// Two chunks of keys and values.
constexpr int shared_bytes(int slabs) { return 2 * 2 * slabs * kPieceBytes; }

template <class T, int kSlabs>
__global__ void __launch_bounds__(kThreads)
    flash_attention(const __grid_constant__ AttentionOp op, const __grid_constant__ Workspace space,
                    const __grid_constant__ Pass pass) {
  using Tile = AttentionTile<T, kSlabs, 2>;
  extern __shared__ __align__(128) std::byte shared[];

  // Later tiles see more keys, so they start first.
  const QueryTile rows = pass.tiles[gridDim.y - 1 - blockIdx.y];
  const Row first_row = pass.rows[rows.first_row];
  const int head = blockIdx.x;
  const int kv_head = head / space.group_heads;
  const int last_position = first_row.position + rows.rows - 1;

  // This lane's two rows
  const int warp_offset = warp_index() * kBlockRows;
  const int offset = warp_offset + lane_index() / 4;
  Tile tile([&](int half, int index) -> uint32_t {
    const size_t row = rows.first_row + min(offset + 8 * half, rows.rows - 1);
    const T* query =
        static_cast<const T*>(op.input) + row * space.heads_pitch + head * space.head_size;
    const int element = Tile::query_element(index);
    return element < space.head_size ? *reinterpret_cast<const uint32_t*>(query + element) : 0;
  });

  const auto piece = [&](int start, int slab) {
    return ptx::shared_address(shared) +
           (start / kChunkTokens % 2 * 2 * kSlabs + slab) * kPieceBytes;
  };
  const auto request = [&](int start) {
    const int page = space.pages_of(first_row.slot)[start / kPageTokens];
    const T* from =
        static_cast<const T*>(op.cache) + space.cache.head_start(page, kv_head, KeyOrValue::kKey);
#pragma unroll
    for (int slab = 0; slab < 2 * kSlabs; ++slab) {
      copy_tokens<kChunkTokens, kThreads>(piece(start, slab), from + slab * kSlabElements, start,
                                          last_position);
    }
    ptx::commit_copies();
  };

  // Only the chunks that some row sees
  int start = first_visible(first_row.position, op.window) / kChunkTokens * kChunkTokens;
  for (request(start); start <= last_position; start += kChunkTokens) {
    ptx::wait_copies<0>();
    __syncthreads();
    if (start + kChunkTokens <= last_position) request(start + kChunkTokens);
    const int warp_position = first_row.position + warp_offset;
    if (start >= warp_position + kBlockRows) continue;

    typename Tile::Scores scores[kChunkBlocks] = {};
#pragma unroll
    for (int i = 0; i < kSlabs * kChunkBlocks; ++i) {
      const int slab = i / kChunkBlocks, block = i % kChunkBlocks;
      tile.score(scores[block], slab, piece(start, slab) + block * kBlockBytes);
    }
    if (start + kChunkTokens - 1 <= warp_position &&
        start >= first_visible(warp_position + kBlockRows - 1, op.window)) {
      tile.softmax(scores, op.scale_log2, [](int, int) { return true; });
    } else {
      tile.softmax(scores, op.scale_log2, [&](int half, int token) {
        const int position = first_row.position + offset + 8 * half;
        return start + token <= position && start + token >= first_visible(position, op.window);
      });
    }
#pragma unroll
    for (int i = 0; i < kSlabs * kChunkBlocks; ++i) {
      const int slab = i % kSlabs, block = i / kSlabs;
      tile.accumulate(scores[block], slab, piece(start, kSlabs + slab) + block * kBlockBytes);
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float scale = 1 / tile.maximum_and_sum(half).y;
    if (offset + 8 * half >= rows.rows) continue;
    const size_t row = rows.first_row + offset + 8 * half;
    T* to = static_cast<T*>(op.output) + row * space.attended_pitch + head * space.head_size;
    tile.for_each_output(half, [&](int element, float first, float second) {
      if (element < space.head_size) store_pair(to + element, first * scale, second * scale);
    });
  }
}

auto choose_kernel(const PrefillContext& context) {
  void (*kernel)(AttentionOp, Workspace, Pass) = nullptr;
  with_16_bit_type(context.precision, [&]<class T>() {
    kernel = context.space.cache.slabs == 1 ? flash_attention<T, 1> : flash_attention<T, 2>;
  });
  return kernel;
}

}  // namespace

void prepare_flash_attention(const PrefillContext& context) {
  allow_shared_memory(reinterpret_cast<const void*>(choose_kernel(context)),
                      shared_bytes(context.space.cache.slabs));
}

void launch_flash_attention(const PrefillContext& context, const AttentionOp& op,
                            const Pass& pass) {
  const dim3 grid(context.space.heads, pass.tile_count);
  const auto kernel = choose_kernel(context);
  const int bytes = shared_bytes(context.space.cache.slabs);
  kernel<<<grid, kThreads, bytes, context.stream>>>(op, context.space, pass);
}

}  // namespace warpfuse::cuda
