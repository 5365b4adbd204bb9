// Flash attention with mma.sync. Keys come in KV tiles that start at fixed positions, and a tile
// that a row cannot see leaves it unchanged, so a row's result does not depend on how its prompt
// was cut up.
#include "cuda/attention/attention.h"
#include "cuda/attention/paged_heads.cuh"
#include "cuda/attention/strided_heads.cuh"
#include "cuda/common/handles.h"
#include "cuda/common/limits.h"

namespace warpfuse::cuda {
namespace {

constexpr int kSm80AttentionThreads = kQueryTileRows / kBlockRows * 32;

// A wide head leaves registers and shared memory for fewer tokens, and for only a part of its
// outputs. Each part finds the scores again.
template <int kHeadChunks>
struct AttentionShape {
  static constexpr int kKvTokens = kHeadChunks <= 2 ? 64 : 32;
  static constexpr int kValueChunks = kHeadChunks <= 4 ? kHeadChunks : 2;
  static constexpr int kChunkBytes = kKvTokens * kBlockRowBytes;                   // of a KV tile
  static constexpr int kBufferBytes = (kHeadChunks + kValueChunks) * kChunkBytes;  // there are two
  static_assert(kPageTokens % kKvTokens == 0);
};

template <class T, int kHeadChunks, class Heads>
__device__ __forceinline__ void attend(const Heads& heads, const QueryBlock& work,
                                       uint32_t shared) {
  constexpr int kKvTokens = AttentionShape<kHeadChunks>::kKvTokens;
  constexpr int kKvBlocks = kKvTokens / kBlockRows;
  constexpr int kValueChunks = AttentionShape<kHeadChunks>::kValueChunks;
  using Tile = WarpAttention<T, kHeadChunks, kValueChunks>;

  // Load the queries into registers
  const int warp_row = warp_index() * kBlockRows;
  Tile tile([&](int half, int index) -> uint32_t {
    const T* query = heads.template query<T>(work, min(own_row(half), work.rows - 1));
    const int element = Tile::query_element(index);
    return element < heads.size() ? *reinterpret_cast<const uint32_t*>(query + element) : 0;
  });

  const auto buffer = [&](int start, int chunk) {
    return shared + start / kKvTokens % 2 * AttentionShape<kHeadChunks>::kBufferBytes +
           chunk * AttentionShape<kHeadChunks>::kChunkBytes;
  };
  const auto request = [&](int start) {
    if (start >= work.end_key()) return;
    heads.template request<T, kHeadChunks, kKvTokens, kSm80AttentionThreads>(
        buffer(start, 0), work, start, KeyOrValue::kKey);
    heads.template request<T, kValueChunks, kKvTokens, kSm80AttentionThreads>(
        buffer(start, kHeadChunks), work, start, KeyOrValue::kValue);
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
    for (int i = 0; i < kValueChunks * kKvBlocks; ++i) {
      const int chunk = i % kValueChunks, block = i / kValueChunks;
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
    const float factor = output_factor(heads.denominator(work, maximum_and_sum));
    T* to = heads.template result<T>(work, own_row(half));
    tile.for_each_output(half, [&](int element, float first, float second) {
      if (work.first_chunk * kBlockColumns + element < heads.size())
        store_pair(to + element, first * factor, second * factor);
    });
  }
}

template <class T, int kHeadChunks, class Heads>
__global__ void __launch_bounds__(kSm80AttentionThreads)
    sm80_attention(const __grid_constant__ Heads heads) {
  extern __shared__ __align__(128) std::byte shared[];
  heads.template for_each_query_block<kQueryTileRows>([&](const QueryBlock& work) {
    attend<T, kHeadChunks>(heads, work, ptx::shared_address(shared));
    __syncthreads();
  });
}

template <class Heads>
AttentionKernel<Heads> prepared_sm80_kernel(DType dtype, int head_size) {
  AttentionKernel<Heads> kernel{};
  with_16_bit_type(dtype, [&]<class T>() {
    with_head_chunks<Heads::kMostChunks>(head_size, [&]<int kChunks>() {
      kernel = {sm80_attention<T, kChunks, Heads>, 2 * AttentionShape<kChunks>::kBufferBytes,
                AttentionShape<kChunks>::kValueChunks};
    });
  });
  allow_shared_memory(reinterpret_cast<const void*>(kernel.function), kernel.shared_bytes);
  return kernel;
}

template <class Heads>
void launch_sm80(const LaunchContext& context, const AttentionKernel<Heads>& kernel,
                 const Heads& heads) {
  kernel.function<<<heads.work_tiles(kQueryTileRows), kSm80AttentionThreads, kernel.shared_bytes,
                    context.stream>>>(heads);
}

}  // namespace

void prepare_sm80_attention(const PassContext& context, const AttentionOp& op) {
  prepared_sm80_kernel<PagedHeads>(context.dtype, op.head_size);
}

void launch_sm80_attention(const PassContext& context, const AttentionOp& op, const Pass& pass) {
  const auto kernel = prepared_sm80_kernel<PagedHeads>(context.dtype, op.head_size);
  launch_sm80(context, kernel, {op, pass, kernel.value_chunks});
}

void launch_sm80_attention(const LaunchContext& context, const StridedAttention& call) {
  launch_sm80(context, prepared_sm80_kernel<StridedHeads>(call.dtype, call.head_size), {call});
}

}  // namespace warpfuse::cuda
