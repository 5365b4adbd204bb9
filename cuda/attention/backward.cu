// Attention's backward pass on tensor cores. A CTA keeps a tile of one side's rows in shared
// memory, and streams the other side's past them.
#include "cuda/attention/accumulators.cuh"
#include "cuda/attention/backward_side.cuh"
#include "cuda/attention/tile_products.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/stages/reduce.cuh"

namespace warpfuse::cuda {
namespace {

// Shared memory holds the two own arrays, two stages of the two passing ones, and then two stages
// of the passing queries' log-sums and deltas.
struct Shape {
  int slabs, own_rows, passing_rows;

  // The keys' side has two gradients in its registers, and so less room for scores.
  WARPFUSE_HOST_DEVICE static constexpr Shape of(bool hopper, bool queries, int slabs) {
    return {slabs, hopper ? 128 : 64, hopper && queries ? 128 : 64};
  }

  WARPFUSE_HOST_DEVICE constexpr int threads() const { return own_rows / kBlockRows * 32; }
  WARPFUSE_HOST_DEVICE constexpr int own_bytes() const { return slabs * own_rows * kLineBytes; }
  WARPFUSE_HOST_DEVICE constexpr int passing_bytes() const {
    return slabs * passing_rows * kLineBytes;
  }
  WARPFUSE_HOST_DEVICE constexpr int statistics_offset() const {
    return 2 * own_bytes() + 4 * passing_bytes();
  }
  constexpr size_t bytes() const { return statistics_offset() + 4 * passing_rows * sizeof(float); }
};

// One tile of own rows, from its first load to its gradients.
template <class T, int kSlabs, class Heads>
class BackwardTile {
  static constexpr bool kQueries = Heads::kQueries;
  static constexpr Shape kShape = Shape::of(kCompiledForHopper, kQueries, kSlabs);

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
        passers_(heads.passers(head, first, first + rows_ - 1)) {}

  __device__ __forceinline__ void run() {
    Step step{passers_.first < passers_.end ? 0 : passers_.heads, passers_.first, 0};
    if (exists(step)) request_own(), request(step);
    if constexpr (kQueries) find_statistics();
    Outputs first_gradient, value_gradient;
    ptx::clear(first_gradient);
    if constexpr (!kQueries) ptx::clear(value_gradient);
#pragma unroll 1
    for (; exists(step); step = after(step)) {
      ptx::wait_copies<0>();
      ptx::publish_shared();
      __syncthreads();
      Scores weights, changes;
      Products::start(weights, own(0), passing(step, 0));
      Products::start(changes, own(1), passing(step, 1));
      if (exists(after(step))) request(after(step));

      Products::template wait<1>(weights);
      weigh(weights, step);
      Operands narrow_weights, narrow_changes;
      if constexpr (!kQueries) {
        narrow<T>(weights, narrow_weights);
        Products::start(value_gradient, narrow_weights, passing(step, 1));
      }

      Products::template wait<kQueries ? 0 : 1>(changes);
#pragma unroll
      for (int i = 0; i < kScores; ++i)
        changes[i] = weights[i] * (changes[i] - statistic(step, kDelta, i));
      narrow<T>(changes, narrow_changes);
      Products::start(first_gradient, narrow_changes, passing(step, 0));
      Products::template wait<0>(first_gradient);
      if constexpr (!kQueries) ptx::pin(value_gradient);
    }
    store(heads_.first_gradient(), first_gradient, heads_.scale);
    if constexpr (!kQueries) store(heads_.gradients.values, value_gradient, 1);
  }

 private:
  static constexpr int kPassing = kShape.passing_rows;
  static constexpr int kScores = kPassing / 2;
  static constexpr int kOwnBytes = kShape.own_bytes();
  static constexpr int kPassingBytes = kShape.passing_bytes();
  static constexpr int kStatisticsOffset = kShape.statistics_offset();
  static constexpr int kLogSum = 0;
  static constexpr int kDelta = 1;

  using Products = TileProducts<T, kSlabs, kRows, kPassing>;
  using Scores = typename Products::Scores;
  using Operands = typename Products::Weights;
  using Outputs = typename Products::Outputs;

  // A tile of passing rows.
  struct Step {
    int head;  // among the passers'
    int first;
    int stage;
  };

  __device__ __forceinline__ bool exists(Step step) const { return step.head < passers_.heads; }
  __device__ __forceinline__ Step after(Step step) const {
    if (step.first + kPassing >= passers_.end)
      return {step.head + 1, passers_.first, 1 - step.stage};
    return {step.head, step.first + kPassing, 1 - step.stage};
  }

  __device__ __forceinline__ uint32_t own(int array) const {
    return ptx::shared_address(shared_) + array * kOwnBytes;
  }
  __device__ __forceinline__ uint32_t passing(Step step, int array) const {
    return own(2) + (2 * step.stage + array) * kPassingBytes;
  }
  __device__ __forceinline__ float* statistics(Step step, int kind) const {
    return reinterpret_cast<float*>(shared_ + kStatisticsOffset) +
           (2 * step.stage + kind) * kPassing;
  }

  // Of the query that score `index` belongs to.
  __device__ __forceinline__ float statistic(Step step, int kind, int index) const {
    if (kQueries) return own_statistics_[kind][index / 2 % 2];
    const float2 two = reinterpret_cast<float2&>(statistics(step, kind)[own_column(index / 4 * 4)]);
    return index % 2 == 0 ? two.x : two.y;
  }

  __device__ __forceinline__ void request_own() const {
#pragma unroll
    for (int array = 0; array < 2; ++array) {
      const HeadLines& lines = heads_.own(array);
      copy_lines<kSlabs, kRows, kThreads>(own(array), lines.at<T>(sequence_, head_, first_),
                                          lines.token_stride, rows_, heads_.size());
    }
  }

  __device__ __forceinline__ void request(Step step) const {
    const int head = passers_.first_head + step.head;
    const int rows = passers_.end - step.first;
#pragma unroll
    for (int array = 0; array < 2; ++array) {
      const HeadLines& lines = heads_.passing(array);
      copy_lines<kSlabs, kPassing, kThreads>(passing(step, array),
                                             lines.at<T>(sequence_, head, step.first),
                                             lines.token_stride, rows, heads_.size());
      if (kQueries || threadIdx.x >= kPassing) continue;
      const HeadLines& numbers = array == kLogSum ? heads_.log_sums : heads_.gradients.deltas;
      ptx::copy_4(ptx::shared_address(statistics(step, array) + threadIdx.x),
                  numbers.at<float>(sequence_, head, step.first + threadIdx.x),
                  static_cast<int>(threadIdx.x) < rows);
    }
    ptx::commit_copies();
  }

  // The four lanes of a row share its elements.
  __device__ __forceinline__ void find_statistics() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first_ + min(own_row(half), rows_ - 1);
      const auto line = [&](const HeadLines& lines) {
        return reinterpret_cast<const uint2*>(lines.at<T>(sequence_, head_, token));
      };
      float delta = 0;
      const auto add = [&](uint32_t results, uint32_t gradients) {
        const float2 a = unpack_pair<T>(results), b = unpack_pair<T>(gradients);
        delta = fmaf(a.y, b.y, fmaf(a.x, b.x, delta));
      };
#pragma unroll
      for (int step = 0; step < kSlabs * kBlockSteps; ++step) {
        const int quad = min(4 * step + lane_index() % 4, heads_.size() / 4 - 1);
        const uint2 a = line(heads_.results)[quad], b = line(heads_.gradients.results)[quad];
        if (quad == 4 * step + lane_index() % 4) add(a.x, b.x), add(a.y, b.y);
      }
      own_statistics_[kDelta][half] = delta = sum_lanes<4>(delta);
      own_statistics_[kLogSum][half] = *heads_.log_sums.template at<float>(sequence_, head_, token);
      if (lane_index() % 4 == 0 && own_row(half) < rows_)
        *heads_.gradients.deltas.template at<float>(sequence_, head_, token) = delta;
    }
  }

  // From scores to the forward pass's weights.
  __device__ __forceinline__ void weigh(Scores& scores, Step step) const {
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const float log_sum = statistic(step, kLogSum, i) * kLog2E;
      scores[i] = ptx::fast_exp2(fmaf(scores[i], heads_.scale_log2(), -log_sum));
    }
    const bool all_meet = kQueries ? heads_.meet(first_, step.first + kPassing - 1)
                                   : heads_.meet(first_ + kRows - 1, step.first);
    if (all_meet) return;
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if (!heads_.meet(first_ + own_row(i / 2 % 2), step.first + own_column(i))) scores[i] = 0;
    }
  }

  __device__ __forceinline__ void store(const HeadLines& to, const Outputs& sums,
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
  const Passers passers_;
  float own_statistics_[2][2] = {};  // [kind][half], of queries
};

template <class T, int kSlabs, class Heads>
__global__ void __launch_bounds__(BackwardTile<T, kSlabs, Heads>::kThreads)
    attention_backward(const __grid_constant__ Heads heads) {
  using Tile = BackwardTile<T, kSlabs, Heads>;
  extern __shared__ __align__(ptx::kSwizzleBytes) std::byte shared[];
  wait_for_earlier_kernels();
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
        Shape::of(context.hopper, Heads::kQueries, ceil_div(call.head_size, kBlockColumns));
    with_16_bit_type(call.precision, [&]<class T>() {
      const auto kernel =
          shape.slabs == 1 ? attention_backward<T, 1, Heads> : attention_backward<T, 2, Heads>;
      allow_shared_memory(reinterpret_cast<const void*>(kernel), shape.bytes());
      launch_early(context, kernel,
                   {heads.tiles(shape.own_rows).pieces(), shape.threads(), shape.bytes()}, heads);
    });
  });
}

}  // namespace warpfuse::cuda
