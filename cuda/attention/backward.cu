// Attention's backward pass on tensor cores. A CTA keeps a tile of one side's rows in shared
// memory, and streams the other side's past them.
#include "cuda/attention/backward_products.cuh"
#include "cuda/attention/backward_side.cuh"
#include "cuda/attention/query_block.cuh"
#include "cuda/common/ptx/math.cuh"
#include "cuda/common/reduce.cuh"

namespace warpfuse::cuda {
namespace {

// Shared memory holds the two own arrays, two buffers of the two streamed ones, and then two
// buffers of the streamed queries' log-sums and deltas.
struct Shape {
  int head_chunks, own_rows, streamed_rows;

  // The keys' side has two gradients in its registers, and so less room for scores.
  WARPFUSE_HOST_DEVICE static constexpr Shape of(bool sm90, bool queries, int head_chunks) {
    return {head_chunks, sm90 ? 128 : 64, sm90 && queries ? 128 : 64};
  }

  WARPFUSE_HOST_DEVICE constexpr int threads() const { return own_rows / kBlockRows * 32; }
  WARPFUSE_HOST_DEVICE constexpr int own_bytes() const {
    return head_chunks * own_rows * kBlockRowBytes;
  }
  WARPFUSE_HOST_DEVICE constexpr int streamed_bytes() const {
    return head_chunks * streamed_rows * kBlockRowBytes;
  }
  WARPFUSE_HOST_DEVICE constexpr int statistics_offset() const {
    return 2 * own_bytes() + 4 * streamed_bytes();
  }
  constexpr size_t bytes() const { return statistics_offset() + 4 * streamed_rows * sizeof(float); }
};

// One tile of own rows, from its first load to its gradients.
template <class T, int kHeadChunks, class Heads>
class BackwardTile {
  static constexpr bool kQueries = Heads::kQueries;
  static constexpr Shape kShape = Shape::of(kCompiledForSm90, kQueries, kHeadChunks);

 public:
  static constexpr int kRows = kShape.own_rows;
  static constexpr int kThreads = kShape.threads();

  __device__ __forceinline__ BackwardTile(const Heads& heads, std::byte* shared, int sequence,
                                          int head, int first)
      : heads_(heads),
        shared_(shared),
        sequence_(sequence),
        head_(head),
        first_(first),
        rows_(min(kRows, heads.own_tokens() - first)),
        streamed_(heads.streamed_past(head, first, first + rows_ - 1)) {}

  __device__ __forceinline__ void run() {
    // Start on the own rows and the first streamed tile
    Step step{streamed_.first < streamed_.end ? 0 : streamed_.heads, streamed_.first, 0};
    if (exists(step)) request_own(), request(step);
    if constexpr (kQueries) find_statistics();
    Outputs first_gradient, value_gradient;
    ptx::clear(first_gradient);
    if constexpr (!kQueries) ptx::clear(value_gradient);
#pragma unroll 1
    for (; exists(step); step = after(step)) {
      // S = Q Kᵀ and dP = dO Vᵀ, while the next tile is copied
      ptx::cp_async_wait<0>();
      ptx::fence_proxy_async();
      __syncthreads();
      Scores weights, changes;
      Products::start(weights, own(0), streamed_array(step, 0));
      Products::start(changes, own(1), streamed_array(step, 1));
      if (exists(after(step))) request(after(step));

      // P = exp(S - log-sum), and dV += Pᵀ dO
      Products::template wait<1>(weights);
      to_probabilities(weights, step);
      Operands weight_fragments, change_fragments;
      if constexpr (!kQueries) {
        to_fragments<T>(weights, weight_fragments);
        Products::start(value_gradient, weight_fragments, streamed_array(step, 1));
      }

      // dS = P ∘ (dP - delta), and dQ += dS K or dK += dSᵀ Q
      Products::template wait<kQueries ? 0 : 1>(changes);
#pragma unroll
      for (int i = 0; i < kScores; ++i)
        changes[i] = weights[i] * (changes[i] - statistic(step, kDelta, i));
      to_fragments<T>(changes, change_fragments);
      Products::start(first_gradient, change_fragments, streamed_array(step, 0));
      Products::template wait<0>(first_gradient);
      if constexpr (!kQueries) ptx::fence_operands(value_gradient);
    }
    store(heads_.first_gradient(), first_gradient, heads_.scale);
    if constexpr (!kQueries) store(heads_.gradients.values, value_gradient, 1);
  }

 private:
  static constexpr int kStreamedRows = kShape.streamed_rows;
  static constexpr int kScores = kStreamedRows / 2;
  static constexpr int kOwnBytes = kShape.own_bytes();
  static constexpr int kStreamedBytes = kShape.streamed_bytes();
  static constexpr int kStatisticsOffset = kShape.statistics_offset();
  static constexpr int kLogSum = 0;
  static constexpr int kDelta = 1;

  using Products = TileProducts<T, kHeadChunks, kRows, kStreamedRows>;
  using Scores = typename Products::Scores;
  using Operands = typename Products::Weights;
  using Outputs = typename Products::Outputs;

  // A tile of streamed rows.
  struct Step {
    int head;  // counts from Streamed::first_head
    int first;
    int buffer;
  };

  __device__ __forceinline__ bool exists(Step step) const { return step.head < streamed_.heads; }
  __device__ __forceinline__ Step after(Step step) const {
    if (step.first + kStreamedRows >= streamed_.end)
      return {step.head + 1, streamed_.first, 1 - step.buffer};
    return {step.head, step.first + kStreamedRows, 1 - step.buffer};
  }

  __device__ __forceinline__ uint32_t own(int which) const {
    return ptx::shared_address(shared_) + which * kOwnBytes;
  }
  __device__ __forceinline__ uint32_t streamed_array(Step step, int which) const {
    return own(2) + (2 * step.buffer + which) * kStreamedBytes;
  }
  __device__ __forceinline__ float* statistics(Step step, int kind) const {
    return reinterpret_cast<float*>(shared_ + kStatisticsOffset) +
           (2 * step.buffer + kind) * kStreamedRows;
  }

  // Of the query that score `index` belongs to.
  __device__ __forceinline__ float statistic(Step step, int kind, int index) const {
    if (kQueries) return own_statistics_[kind][index / 2 % 2];
    const float2 two = reinterpret_cast<float2&>(statistics(step, kind)[own_column(index / 4 * 4)]);
    return index % 2 == 0 ? two.x : two.y;
  }

  __device__ __forceinline__ void request_own() const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const HeadArray& array = heads_.own(which);
      copy_rows<kHeadChunks, kRows, kThreads>(own(which), array.at<T>(sequence_, head_, first_),
                                              array.token_stride, rows_, heads_.size());
    }
  }

  __device__ __forceinline__ void request(Step step) const {
    const int head = streamed_.first_head + step.head;
    const int rows = streamed_.end - step.first;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const HeadArray& array = heads_.streamed_array(which);
      copy_rows<kHeadChunks, kStreamedRows, kThreads>(streamed_array(step, which),
                                                      array.at<T>(sequence_, head, step.first),
                                                      array.token_stride, rows, heads_.size());
      if (kQueries || threadIdx.x >= kStreamedRows) continue;
      const HeadArray& numbers = which == kLogSum ? heads_.log_sums : heads_.gradients.deltas;
      ptx::cp_async_4(ptx::shared_address(statistics(step, which) + threadIdx.x),
                      numbers.at<float>(sequence_, head, step.first + threadIdx.x),
                      static_cast<int>(threadIdx.x) < rows);
    }
    ptx::cp_async_commit();
  }

  // The four lanes of a row share its elements.
  __device__ __forceinline__ void find_statistics() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first_ + min(own_row(half), rows_ - 1);
      const auto vector = [&](const HeadArray& array) {
        return reinterpret_cast<const uint2*>(array.at<T>(sequence_, head_, token));
      };
      float delta = 0;
      const auto add = [&](uint32_t results, uint32_t gradients) {
        const float2 a = unpack_pair<T>(results), b = unpack_pair<T>(gradients);
        delta = fmaf(a.y, b.y, fmaf(a.x, b.x, delta));
      };
#pragma unroll
      for (int step = 0; step < kHeadChunks * kBlockSteps; ++step) {
        const int quad = min(4 * step + lane_index() % 4, heads_.size() / 4 - 1);
        const uint2 a = vector(heads_.results)[quad], b = vector(heads_.gradients.results)[quad];
        if (quad == 4 * step + lane_index() % 4) add(a.x, b.x), add(a.y, b.y);
      }
      own_statistics_[kDelta][half] = delta = sum_lanes<4>(delta);
      own_statistics_[kLogSum][half] = *heads_.log_sums.template at<float>(sequence_, head_, token);
      if (lane_index() % 4 == 0 && own_row(half) < rows_)
        *heads_.gradients.deltas.template at<float>(sequence_, head_, token) = delta;
    }
  }

  // From scores to the forward pass's weights.
  __device__ __forceinline__ void to_probabilities(Scores& scores, Step step) const {
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const float log_sum = statistic(step, kLogSum, i) * kLog2E;
      scores[i] = ptx::fast_exp2(fmaf(scores[i], heads_.scale_log2(), -log_sum));
    }
    const bool unmasked = kQueries ? heads_.attends(first_, step.first + kStreamedRows - 1)
                                   : heads_.attends(first_ + kRows - 1, step.first);
    if (unmasked) return;
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if (!heads_.attends(first_ + own_row(i / 2 % 2), step.first + own_column(i))) scores[i] = 0;
    }
  }

  __device__ __forceinline__ void store(const HeadArray& to, const Outputs& sums,
                                        float factor) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (own_row(half) >= rows_) continue;
      store_row(to.at<T>(sequence_, head_, first_ + own_row(half)), heads_.size(), sums, half,
                factor);
    }
  }

  const Heads& heads_;
  std::byte* const shared_;
  const int sequence_, head_, first_, rows_;
  const Streamed streamed_;
  float own_statistics_[2][2] = {};  // [kind][half], of queries
};

template <class T, int kHeadChunks, class Heads>
__global__ void __launch_bounds__(BackwardTile<T, kHeadChunks, Heads>::kThreads)
    attention_backward(const __grid_constant__ Heads heads) {
  using Tile = BackwardTile<T, kHeadChunks, Heads>;
  extern __shared__ __align__(ptx::kSwizzleBytes) std::byte shared[];
  grid_dependency_sync();
  heads.tiles(Tile::kRows).for_each([&](int sequence, int head, int first) {
    Tile(heads, shared, sequence, head, first).run();
    __syncthreads();
  });
}

}  // namespace

void launch_attention_backward(const LaunchContext& context, const StridedAttention& call,
                               const StridedGradients& gradients) {
  for_each_side(call, gradients, [&]<class Heads>(const Heads& heads) {
    const Shape shape =
        Shape::of(context.sm90, Heads::kQueries, ceil_div(call.head_size, kBlockColumns));
    with_16_bit_type(call.dtype, [&]<class T>() {
      const auto kernel = shape.head_chunks == 1 ? attention_backward<T, 1, Heads>
                                                 : attention_backward<T, 2, Heads>;
      allow_shared_memory(reinterpret_cast<const void*>(kernel), shape.bytes());
      launch_dependent(context, kernel,
                       {heads.tiles(shape.own_rows).work_tiles(), shape.threads(), shape.bytes()},
                       heads);
    });
  });
}

}  // namespace warpfuse::cuda
