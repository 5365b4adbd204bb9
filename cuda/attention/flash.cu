// Flash attention with mma.sync. Keys come in chunks that start at fixed positions, and a chunk
// that a row cannot see leaves it unchanged, so a row's result does not depend on how its prompt
// was cut up.
#include "cuda/attention/paged_heads.cuh"
#include "cuda/attention/strided_heads.cuh"
#include "cuda/handles.h"
#include "cuda/pass/kernels.h"

namespace warpfuse::cuda {
namespace {

constexpr int kThreads = kQueryTileRows / kBlockRows * 32;
constexpr int kChunkTokens = 64;
constexpr int kChunkBlocks = kChunkTokens / kBlockRows;
constexpr int kPieceBytes = kChunkBlocks * kBlockBytes;  // a chunk of one slab
static_assert(kPageTokens % kChunkTokens == 0);

// Two chunks of keys and values.
constexpr int shared_bytes(int head_size) {
  return 2 * 2 * ceil_div(head_size, kBlockColumns) * kPieceBytes;
}

template <class T, int kSlabs, class Heads>
__device__ __forceinline__ void attend(const Heads& heads, const QuerySpan& span, uint32_t shared) {
  using Tile = AttentionTile<T, kSlabs, 2>;
  const int warp_row = warp_index() * kBlockRows;
  const auto own_row = [&](int half) { return warp_row + 8 * half + lane_index() / 4; };
  Tile tile([&](int half, int index) -> uint32_t {
    const T* query = heads.template query<T>(span, min(own_row(half), span.rows - 1));
    const int element = Tile::query_element(index);
    return element < heads.size() ? *reinterpret_cast<const uint32_t*>(query + element) : 0;
  });

  const auto piece = [&](int start, int slab) {
    return shared + (start / kChunkTokens % 2 * 2 * kSlabs + slab) * kPieceBytes;
  };
  const auto request = [&](int start) {
    if (start >= span.end_key()) return;
#pragma unroll
    for (const KeyOrValue part : {KeyOrValue::kKey, KeyOrValue::kValue}) {
      heads.template request<T, kSlabs, kChunkTokens, kThreads>(
          piece(start, static_cast<int>(part) * kSlabs), span, start, part);
    }
    ptx::commit_copies();
  };

  // Only the chunks that some row sees
  int start = span.first_key(0) / kChunkTokens * kChunkTokens;
  for (request(start); start < span.end_key(); start += kChunkTokens) {
    ptx::wait_copies<0>();
    __syncthreads();
    request(start + kChunkTokens);
    if (start >= span.end_key(warp_row + kBlockRows - 1)) continue;

    typename Tile::Scores scores[kChunkBlocks] = {};
#pragma unroll
    for (int i = 0; i < kSlabs * kChunkBlocks; ++i) {
      const int slab = i / kChunkBlocks, block = i % kChunkBlocks;
      tile.score(scores[block], slab, piece(start, slab) + block * kBlockBytes);
    }
    if (start + kChunkTokens <= span.end_key(warp_row) &&
        start >= span.first_key(warp_row + kBlockRows - 1)) {
      tile.softmax(scores, heads.scale_log2(), [](int, int) { return true; });
    } else {
      tile.softmax(scores, heads.scale_log2(), [&](int half, int token) {
        const int key = start + token;
        return key >= span.first_key(own_row(half)) && key < span.end_key(own_row(half));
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
    const float2 maximum_and_sum = tile.maximum_and_sum(half);
    if (own_row(half) >= span.rows) continue;
    if (lane_index() % 4 == 0) heads.keep_log_sum(span, own_row(half), maximum_and_sum);
    const float factor = output_factor(maximum_and_sum.y);
    T* to = heads.template result<T>(span, own_row(half));
    tile.for_each_output(half, [&](int element, float first, float second) {
      if (element < heads.size()) store_pair(to + element, first * factor, second * factor);
    });
  }
}

template <class T, int kSlabs, class Heads>
__global__ void __launch_bounds__(kThreads) flash_attention(const __grid_constant__ Heads heads) {
  extern __shared__ __align__(128) std::byte shared[];
  heads.template for_each_span<kQueryTileRows>([&](const QuerySpan& span) {
    attend<T, kSlabs>(heads, span, ptx::shared_address(shared));
    __syncthreads();
  });
}

template <class Heads>
auto prepared_kernel(DType precision, int head_size) {
  void (*kernel)(Heads) = nullptr;
  with_16_bit_type(precision, [&]<class T>() {
    kernel =
        head_size <= kBlockColumns ? flash_attention<T, 1, Heads> : flash_attention<T, 2, Heads>;
  });
  allow_shared_memory(reinterpret_cast<const void*>(kernel), shared_bytes(head_size));
  return kernel;
}

template <class Heads>
void launch(const LaunchContext& context, DType precision, const Heads& heads) {
  const auto kernel = prepared_kernel<Heads>(precision, heads.size());
  const int ctas = heads.pieces(kQueryTileRows);
  kernel<<<ctas, kThreads, shared_bytes(heads.size()), context.stream>>>(heads);
}

}  // namespace

void prepare_flash_attention(const PrefillContext& context) {
  prepared_kernel<PagedHeads>(context.precision, context.space.head_size);
}

void launch_flash_attention(const PrefillContext& context, const AttentionOp& op,
                            const Pass& pass) {
  launch(context, context.precision, PagedHeads{op, context.space, pass});
}

void launch_flash_attention(const LaunchContext& context, const StridedAttention& call) {
  launch(context, call.precision, StridedHeads{call});
}

}  // namespace warpfuse::cuda
