// Flash attention with TMA and wgmma, warp-specialised and persistent. Keys come in KV tiles that
// start at fixed positions, and a tile that a row cannot see leaves it unchanged, so its result
// does not depend on how its prompt was cut.
#include <algorithm>

#include "cuda/attention/sm90_loads.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/sm90_pipeline.cuh"
#include "cuda/common/tensor_map.h"

namespace warpfuse::cuda {
namespace {

// The online softmax of a lane's two rows. Accumulator i is of the lane's row i / 2 % 2.
class OnlineSoftmax {
 public:
  __device__ __forceinline__ explicit OnlineSoftmax(float scale_log2) : scale_log2_(scale_log2) {}

  // Turns scores into weights. A row whose scores are all -inf stays as it was.
  template <int kCount>
  __device__ __forceinline__ void update(float (&scores)[kCount]) {
    float highest[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < kCount; ++i) highest[i / 2 % 2] = fmaxf(highest[i / 2 % 2], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float maximum = fmaxf(maximum_[row], max_lanes<4>(highest[row]) * scale_log2_);
      decay_[row] = ptx::fast_exp2(maximum_[row] - maximum);
      maximum_[row] = maximum;
      sum_[row] *= decay_[row];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = ptx::fast_exp2(fmaf(scores[i], scale_log2_, -maximum_[i / 2 % 2]));
      sum_[i / 2 % 2] += scores[i];
    }
  }

  // Brings the outputs of earlier keys to the scale of the latest weights.
  template <int kCount>
  __device__ __forceinline__ void rescale(float (&outputs)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) outputs[i] *= decay_[i / 2 % 2];
  }

  // All lanes must call.
  __device__ __forceinline__ float2 maximum_and_sum(int row) const {
    return {maximum_[row], sum_lanes<4>(sum_[row])};
  }

 private:
  float scale_log2_;  // positive
  float maximum_[2] = {kNoScore, kNoScore};
  float sum_[2] = {0, 0};  // this lane's share
  float decay_[2] = {0, 0};
};

static_assert(kSm90QueryRows == kConsumerGroups * ptx::kWarpgroupRows &&
              kSm90QueryRows == kPageTokens);

// A wide head leaves registers and shared memory for fewer tokens, and for only a part of its
// outputs. Each part finds the scores again.
template <int kHeadChunks>
struct AttentionShared {
  static constexpr int kKvTokens = kHeadChunks <= 2 ? kPageTokens : 2 * kPageTokens / kHeadChunks;
  static constexpr int kValueChunks = kHeadChunks < 4 ? kHeadChunks : 4;
  static constexpr int kKvChunkBytes = kKvTokens * kBlockRowBytes;

  Pipeline<(kHeadChunks <= 2 ? 2 : 1), kHeadChunks * kChunkBytes> queries;
  Pipeline<2, kHeadChunks * kKvChunkBytes> keys;
  Pipeline<2, kValueChunks * kKvChunkBytes> values;
};

// `Heads` is PagedCopies or StridedCopies.
template <class T, int kHeadChunks, class Heads>
class Sm90Attention {
  using Shared = AttentionShared<kHeadChunks>;
  static constexpr int kKvTokens = Shared::kKvTokens;
  static constexpr int kKvChunkBytes = Shared::kKvChunkBytes;

 public:
  __device__ __forceinline__ Sm90Attention(const Heads& heads, const Shared& shared)
      : heads_(heads), queries_(shared.queries), keys_(shared.keys), values_(shared.values) {}

  __device__ __forceinline__ void produce() {
    if (!is_producer()) return;
    const auto send = [](auto& cursor, int chunks, int bytes, auto load_chunk) {
      cursor.claim(chunks * bytes);
      for (int chunk = 0; chunk < chunks; ++chunk)
        load_chunk(ChunkTarget{chunk, cursor.data() + chunk * bytes, bytes, cursor.full()});
      cursor.advance();
    };
    heads_.template for_each_query_block<kSm90QueryRows>([&](const QueryBlock& work) {
      send(queries_, kHeadChunks, kChunkBytes,
           [&](ChunkTarget to) { heads_.copy_queries(to, work); });
      for (int tile = first_tile(work); tile <= last_tile(work); ++tile) {
        const auto tokens = heads_.find_tokens(work, tile * kKvTokens);
        send(keys_, kHeadChunks, kKvChunkBytes,
             [&](ChunkTarget to) { heads_.copy_tokens(to, tokens, KeyOrValue::kKey); });
        send(values_, Shared::kValueChunks, kKvChunkBytes,
             [&](ChunkTarget to) { heads_.copy_tokens(to, tokens, KeyOrValue::kValue); });
      }
    });
  }

  __device__ __forceinline__ void consume() {
    if (group_ == 1) pass_turn();
    heads_.template for_each_query_block<kSm90QueryRows>([&](const QueryBlock& work) {
      const auto queries = ptx::MatrixDescriptor::at(queries_.acquire() +
                                                     group_ * ptx::kWarpgroupRows * kBlockRowBytes);
      OnlineSoftmax softmax(heads_.scale_log2());
      Scores scores;
      Weights weights;
      Outputs outputs = {};
      const auto run_softmax = [&](int tile) {
        ptx::fence_operands(scores);
        keys_.release(), keys_.advance();
        mask(scores, work, tile);
        softmax.update(scores);
        ptx::fence_operands(scores);
      };
      const auto finish_values = [&] {
        ptx::wgmma_wait<0>();
        ptx::fence_operands(outputs);
        values_.release(), values_.advance();
      };

      // Prologue: the first tile's scores
      take_turn([&] { start_scores(scores, queries); });
      ptx::wgmma_wait<0>();
      run_softmax(first_tile(work));
      to_fragments<T>(scores, weights);

      // Mainloop: a tile's softmax runs while the tensor cores add up the values of the tile before
#pragma unroll 1
      for (int tile = first_tile(work) + 1; tile <= last_tile(work); ++tile) {
        take_turn([&] { start_scores(scores, queries), start_values(outputs, weights); });
        ptx::wgmma_wait<1>();
        run_softmax(tile);
        finish_values();
        softmax.rescale(outputs);
        to_fragments<T>(scores, weights);
      }

      // Epilogue: the last tile's values. The producer can already fetch the next queries
      queries_.release(), queries_.advance();
      start_values(outputs, weights);
      finish_values();
      store(outputs, softmax, work);
    });
  }

 private:
  using Scores = float[kKvTokens / 2];
  using Weights = ptx::Fragment[kKvTokens / 16];
  using Outputs = float[Shared::kValueChunks * kBlockColumns / 2];

  __device__ __forceinline__ static int first_tile(const QueryBlock& work) {
    return work.first_key(0) / kKvTokens;
  }
  __device__ __forceinline__ static int last_tile(const QueryBlock& work) {
    return max(work.end_key() - 1, 0) / kKvTokens;
  }

  // Ping-pong: the warpgroups issue their wgmmas in turn, so that each has its softmax during the
  // other's.
  template <class Issue>
  __device__ __forceinline__ void take_turn(Issue issue) const {
    ptx::sync_barrier(1 + group_, kConsumerThreads);
    issue();
    pass_turn();
  }

  __device__ __forceinline__ void pass_turn() const {
    ptx::arrive_at_barrier(2 - group_, kConsumerThreads);
  }

  __device__ __forceinline__ void start_scores(Scores& scores,
                                               ptx::MatrixDescriptor queries) const {
    const auto keys = ptx::MatrixDescriptor::at(keys_.acquire());
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kHeadChunks * kBlockSteps; ++step) {
      const int chunk = step / kBlockSteps, offset = step % kBlockSteps * kStepBytes;
      ptx::wgmma<T>(scores, queries + (chunk * kChunkBytes + offset),
                    keys + (chunk * kKvChunkBytes + offset), step > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void start_values(Outputs& outputs, const Weights& weights) const {
    const auto values = ptx::MatrixDescriptor::at(values_.acquire(), kKvChunkBytes);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKvTokens / 16; ++step) {
      ptx::wgmma<T, true>(outputs, weights[step], values + step * kBlockBytes, true);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ static void mask(Scores& scores, const QueryBlock& work, int tile) {
    const int start = tile * kKvTokens;
    if (start + kKvTokens <= work.end_key(0) && start >= work.first_key(kSm90QueryRows - 1)) return;
    // One unsigned comparison tests both ends of the window
    const int own_start = start + lane_index() % 4 * 2;
    int first[2];
    unsigned count[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first[half] = work.first_key(own_row(half)) - own_start;
      count[half] = work.end_key(own_row(half)) - own_start - first[half];
    }
#pragma unroll
    for (int i = 0; i < kKvTokens / 2; ++i) {
      const unsigned index = i / 4 * 8 + i % 2 - first[i / 2 % 2];
      scores[i] = index < count[i / 2 % 2] ? scores[i] : -INFINITY;
    }
  }

  __device__ __forceinline__ void store(const Outputs& outputs, const OnlineSoftmax& softmax,
                                        const QueryBlock& work) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 maximum_and_sum = softmax.maximum_and_sum(half);
      if (own_row(half) >= work.rows) continue;
      if (lane_index() % 4 == 0) heads_.store_log_sum_exp(work, own_row(half), maximum_and_sum);
      const float sum = heads_.denominator(work, maximum_and_sum);
      const float factor = sum == 0 ? 0 : ptx::fast_inverse(sum);
      store_row(heads_.template result<T>(work, own_row(half)),
                heads_.size() - work.first_chunk * kBlockColumns, outputs, half, factor);
    }
  }

  const Heads& heads_;
  const int group_ = ptx::warpgroup_index();
  typename decltype(Shared::queries)::Cursor queries_;
  typename decltype(Shared::keys)::Cursor keys_;
  typename decltype(Shared::values)::Cursor values_;
};

template <class T, int kHeadChunks, class Heads>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    sm90_attention(const __grid_constant__ Heads heads) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(ptx::kSwizzleBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<AttentionShared<kHeadChunks>*>(memory);
  if (threadIdx.x == 0) shared.queries.set_up(), shared.keys.set_up(), shared.values.set_up();
  __syncthreads();
  grid_dependency_sync();
  Sm90Attention<T, kHeadChunks, Heads> attention(heads, shared);
  run_roles([&] { attention.produce(); }, [&] { attention.consume(); });
#endif
}

template <class Heads>
AttentionKernel<Heads> prepared_kernel(DType dtype, int head_size) {
  AttentionKernel<Heads> kernel{};
  with_16_bit_type(dtype, [&]<class T>() {
    with_head_chunks<Heads::kMostChunks>(head_size, [&]<int kChunks>() {
      using Shared = AttentionShared<kChunks>;
      kernel = {sm90_attention<T, kChunks, Heads>, sizeof(Shared), Shared::kValueChunks};
    });
  });
  allow_shared_memory(reinterpret_cast<const void*>(kernel.function), kernel.shared_bytes);
  return kernel;
}

template <class Heads>
void launch(const LaunchContext& context, const AttentionKernel<Heads>& kernel,
            const Heads& heads) {
  const int ctas = std::min(heads.work_tiles(kSm90QueryRows), context.multiprocessors);
  launch_dependent(context, kernel.function, {ctas, kPipelineThreads, kernel.shared_bytes}, heads);
}

CUtensorMap map_queries(const AttentionOp& op, uint64_t rows) {
  const uint64_t head_size = op.head_size;
  return map_swizzled({op.queries,
                       {head_size, static_cast<uint64_t>(op.heads), rows},
                       {2 * head_size, uint64_t{2} * op.query_pitch},
                       {kBlockColumns, 1, kSm90QueryRows}});
}

CUtensorMap map_heads(const StridedAttention& call, const HeadArray& array, uint64_t heads,
                      uint64_t tokens) {
  const auto bytes = [](int64_t stride) { return std::max<uint64_t>(2 * stride, 16); };
  return map_swizzled(
      {array.data,
       {static_cast<uint64_t>(call.head_size), tokens, heads, static_cast<uint64_t>(call.batch)},
       {bytes(array.token_stride), bytes(array.head_stride), bytes(array.batch_stride)},
       {kBlockColumns, kPageTokens, 1, 1}});
}

}  // namespace

void prepare_sm90_attention(const PassContext& context, const AttentionOp& op) {
  prepared_kernel<PagedCopies>(context.dtype, op.head_size);
}

void launch_sm90_attention(const PassContext& context, const AttentionOp& op, const Pass& pass) {
  const auto kernel = prepared_kernel<PagedCopies>(context.dtype, op.head_size);
  launch(
      context, kernel,
      PagedCopies{{op, pass, kernel.value_chunks}, map_queries(op, pass.row_count), context.zeros});
}

void launch_sm90_attention(const LaunchContext& context, const StridedAttention& call) {
  launch(context, prepared_kernel<StridedCopies>(call.dtype, call.head_size),
         StridedCopies{{call},
                       map_heads(call, call.queries, call.heads, call.query_tokens),
                       map_heads(call, call.keys, call.kv_heads, call.key_tokens),
                       map_heads(call, call.values, call.kv_heads, call.key_tokens)});
}

}  // namespace warpfuse::cuda
