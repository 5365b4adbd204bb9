// Flash attention with mma.sync. Keys come in KV tiles that start at fixed positions, and a tile
// that a row cannot see leaves it unchanged, so a row's result does not depend on how its prompt
// was cut up.
#include "cuda/attention/attention.h"
#include "cuda/attention/paged_heads.cuh"
#include "cuda/attention/strided_heads.cuh"
#include "cuda/common/handles.h"

namespace warpfuse::cuda {
namespace {

constexpr int kThreads = kQueryTileRows / kBlockRows * 32;
constexpr int kKvTokens = 64;
constexpr int kKvBlocks = kKvTokens / kBlockRows;
constexpr int kKvChunkBytes = kKvBlocks * kBlockBytes;  // a head chunk of a KV tile
static_assert(kPageTokens % kKvTokens == 0);

// Keys and values are double-buffered.
constexpr int shared_bytes(int head_size) {
  return 2 * 2 * ceil_div(head_size, kBlockColumns) * kKvChunkBytes;
}

template <class T, int kHeadChunks, class Heads>
__device__ __forceinline__ void attend(const Heads& heads, const QueryBlock& work,
                                       uint32_t shared) {
  using Tile = WarpAttention<T, kHeadChunks, 2>;

  // Load the queries into registers
  const int warp_row = warp_index() * kBlockRows;
  const auto own_row = [&](int half) { return warp_row + 8 * half + lane_index() / 4; };
  Tile tile([&](int half, int index) -> uint32_t {
    const T* query = heads.template query<T>(work, min(own_row(half), work.rows - 1));
    const int element = Tile::query_element(index);
    return element < heads.size() ? *reinterpret_cast<const uint32_t*>(query + element) : 0;
  });

  const auto buffer = [&](int start, int chunk) {
    return shared + (start / kKvTokens % 2 * 2 * kHeadChunks + chunk) * kKvChunkBytes;
  };
  const auto request = [&](int start) {
    if (start >= work.end_key()) return;
#pragma unroll
    for (const KeyOrValue part : {KeyOrValue::kKey, KeyOrValue::kValue}) {
      heads.template request<T, kHeadChunks, kKvTokens, kThreads>(
          buffer(start, static_cast<int>(part) * kHeadChunks), work, start, part);
    }
    ptx::cp_async_commit();
  };

  // Go through the KV tiles that some row sees, copying each during the one before
  int start = work.first_key(0) / kKvTokens * kKvTokens;
  for (request(start); start < work.end_key(); start += kKvTokens) {
    ptx::cp_async_wait<0>();
    __syncthreads();
    request(start + kKvTokens);
    if (start >= work.end_key(warp_row + kBlockRows - 1)) continue;

    // S = Q Kᵀ
    typename Tile::Scores scores[kKvBlocks] = {};
#pragma unroll
    for (int i = 0; i < kHeadChunks * kKvBlocks; ++i) {
      const int chunk = i / kKvBlocks, block = i % kKvBlocks;
      tile.score(scores[block], chunk, buffer(start, chunk) + block * kBlockBytes);
    }

    // Online softmax, with a mask only where the tile needs one
    if (start + kKvTokens <= work.end_key(warp_row) &&
        start >= work.first_key(warp_row + kBlockRows - 1)) {
      tile.softmax(scores, heads.scale_log2(), [](int, int) { return true; });
    } else {
      tile.softmax(scores, heads.scale_log2(), [&](int half, int token) {
        const int key = start + token;
        return key >= work.first_key(own_row(half)) && key < work.end_key(own_row(half));
      });
    }

    // O += P V
#pragma unroll
    for (int i = 0; i < kHeadChunks * kKvBlocks; ++i) {
      const int chunk = i % kHeadChunks, block = i / kHeadChunks;
      tile.accumulate(scores[block], chunk,
                      buffer(start, kHeadChunks + chunk) + block * kBlockBytes);
    }
  }

  // Normalise and store
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float2 maximum_and_sum = tile.maximum_and_sum(half);
    if (own_row(half) >= work.rows) continue;
    if (lane_index() % 4 == 0) heads.store_log_sum_exp(work, own_row(half), maximum_and_sum);
    const float factor = output_factor(maximum_and_sum.y);
    T* to = heads.template result<T>(work, own_row(half));
    tile.for_each_output(half, [&](int element, float first, float second) {
      if (element < heads.size()) store_pair(to + element, first * factor, second * factor);
    });
  }
}

template <class T, int kHeadChunks, class Heads>
__global__ void __launch_bounds__(kThreads) sm80_attention(const __grid_constant__ Heads heads) {
  extern __shared__ __align__(128) std::byte shared[];
  heads.template for_each_query_block<kQueryTileRows>([&](const QueryBlock& work) {
    attend<T, kHeadChunks>(heads, work, ptx::shared_address(shared));
    __syncthreads();
  });
}

template <class Heads>
auto prepared_kernel(DType dtype, int head_size) {
  void (*kernel)(Heads) = nullptr;
  with_16_bit_type(dtype, [&]<class T>() {
    kernel = head_size <= kBlockColumns ? sm80_attention<T, 1, Heads> : sm80_attention<T, 2, Heads>;
  });
  allow_shared_memory(reinterpret_cast<const void*>(kernel), shared_bytes(head_size));
  return kernel;
}

template <class Heads>
void launch(const LaunchContext& context, DType dtype, const Heads& heads) {
  const auto kernel = prepared_kernel<Heads>(dtype, heads.size());
  const int ctas = heads.work_tiles(kQueryTileRows);
  kernel<<<ctas, kThreads, shared_bytes(heads.size()), context.stream>>>(heads);
}

}  // namespace

void prepare_sm80_attention(const PassContext& context, const AttentionOp& op) {
  prepared_kernel<PagedHeads>(context.dtype, op.head_size);
}

void launch_sm80_attention(const PassContext& context, const AttentionOp& op, const Pass& pass) {
  launch(context, context.dtype, PagedHeads{op, pass});
}

void launch_sm80_attention(const LaunchContext& context, const StridedAttention& call) {
  launch(context, call.dtype, StridedHeads{call});
}

}  // namespace warpfuse::cuda
