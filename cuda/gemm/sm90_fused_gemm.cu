// An RMSNorm, a product and a GELU on many rows, as one cooperative launch of the sm_90 GEMM.
//
// The whole grid norms the rows first. Inside the mainloop that work would be repeated for every
// tile of outputs, and would keep the tensor cores waiting.
#include <cooperative_groups.h>

#include "cuda/gemm/sm90_kernel.cuh"

namespace warpfuse::cuda {
namespace {

// What a lane loads at once.
template <class T>
struct alignas(16) Vector {
  static constexpr int kPairs = 4;
  Pair<T> pairs[kPairs];
};

// A lane's next kCount vectors of a row, whose loads overlap. Those past the end are zeros.
template <class T, int kCount>
struct LaneVectors {
  Vector<T> vectors[kCount];

  __device__ __forceinline__ LaneVectors(const Vector<T>* row, int first, int end) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      vectors[i] = first + 32 * i < end ? row[first + 32 * i] : Vector<T>{};
  }

  __device__ __forceinline__ float2 pair(int vector, int index) const {
    return unpack_pair<T>(vectors[vector].pairs[index]);
  }
};

// One row of so many vectors, by one warp.
template <class T, class Gain>
__device__ __forceinline__ void normalise_row(const Vector<T>* x, const Vector<Gain>* gain,
                                              int vectors, float epsilon, Vector<T>* normed) {
  constexpr int kPairs = Vector<T>::kPairs;
  constexpr int kLoads = 16;

  // Add up the squares
  float squares = 0;
#pragma unroll 1
  for (int first = lane_index(); first < vectors; first += 32 * kLoads) {
    const LaneVectors<T, kLoads> values(x, first, vectors);
#pragma unroll
    for (int i = 0; i < kLoads * kPairs; ++i) {
      const auto [even, odd] = values.pair(i / kPairs, i % kPairs);
      squares += fmaf(even, even, odd * odd);
    }
  }
  const float scale = rsqrtf(sum_lanes(squares) / (2 * kPairs * vectors) + epsilon);

  // Read the row again, now with the gain
#pragma unroll 1
  for (int first = lane_index(); first < vectors; first += 32 * kLoads / 2) {
    const LaneVectors<T, kLoads / 2> values(x, first, vectors);
    const LaneVectors<Gain, kLoads / 2> gains(gain, first, vectors);
#pragma unroll
    for (int i = 0; i < kLoads / 2; ++i) {
      Vector<T> results;
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const float2 value = values.pair(i, pair), factor = gains.pair(i, pair);
        results.pairs[pair] = pack_pair<T>(value.x * scale * factor.x, value.y * scale * factor.y);
      }
      if (first + 32 * i < vectors) normed[first + 32 * i] = results;
    }
  }
}

template <class T, int kRows>
class FusedGemm {
  using Mainloop = A16Mainloop<T, kRows, /*kStored=*/0>;

 public:
  // Runs the norm, and waits for the whole grid to have done so.
  __device__ __forceinline__ FusedGemm(const GemmArguments& arguments, GemmShared<kRows>& shared)
      : arguments_(arguments), shared_(shared), next_(shared.pipeline) {
    with_type(arguments.fused_norm.dtype, [&]<class Gain>() WARPFUSE_INLINE { normalise<Gain>(); });
    ptx::fence_proxy_async_global();
    cooperative_groups::this_grid().sync();
  }

  __device__ __forceinline__ void produce() {
    if (!is_producer()) return;
    ptx::fence_proxy_async_global();
    for_each_tile<kRows>(arguments_, [&](WorkTile tile, uint32_t /*phase*/) {
      Mainloop(arguments_, next_, tile).produce();
    });
  }

  __device__ __forceinline__ void consume() {
    for_each_tile<kRows>(arguments_, [&](WorkTile tile, uint32_t /*phase*/) WARPFUSE_INLINE {
      float sums[kRows / 2];
      Mainloop(arguments_, next_, tile).consume(sums);
#pragma unroll
      for (float& sum : sums) sum = activate<T>(Activation::kGeluTanh, sum);
      GemmEpilogue<T, kRows>(arguments_, tile, shared_.staging).store(sums);
    });
  }

 private:
  template <class Gain>
  __device__ __forceinline__ void normalise() const {
    const FusedNorm& norm = arguments_.fused_norm;
    const int vectors = arguments_.op.matrix.padded_inputs() / (2 * Vector<T>::kPairs);
#pragma unroll 1
    for (int row = warp_index() * gridDim.x + blockIdx.x; row < arguments_.pass.row_count;
         row += kPipelineThreads / 32 * gridDim.x) {
      const size_t start = widening_multiply(row, vectors);
      normalise_row(static_cast<const Vector<T>*>(norm.input) + start,
                    static_cast<const Vector<Gain>*>(norm.gain), vectors, norm.epsilon,
                    static_cast<Vector<T>*>(norm.normed) + start);
    }
  }

  const GemmArguments& arguments_;
  GemmShared<kRows>& shared_;
  typename GemmPipeline<kRows>::Cursor next_;
};

}  // namespace

void launch_sm90_fused_gemm(const PassContext& context, const LinearOp& op, const FusedNorm& norm,
                            int rows) {
  const GemmVariants variants = gemm_variants<FusedGemm>(context.dtype);
  prepare_variants(variants);
  launch_best_variant(context, variants,
                      {.op = op, .fused_norm = norm, .pass = {.row_count = rows}});
}

}  // namespace warpfuse::cuda
