// What the parts of the sm_90 GEMM share: its arguments, a CTA's work tile, and the pipeline of
// that tile's operands.
#pragma once

#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/sm90_pipeline.cuh"
#include "cuda/gemm/gemm.h"

namespace warpfuse::cuda {

// A CTA takes a tile of weights for each consumer warp. A cluster's CTAs share their rows.
inline constexpr int kCtaTiles = kConsumerThreads / 32;
inline constexpr int kClusterCtas = 2;
inline constexpr int kClusterTiles = kClusterCtas * kCtaTiles;

inline constexpr int kPrefetchedRows = 8;

struct GemmArguments {
  CUtensorMap inputs, weights, scales, residual;
  LinearOp op;
  QuantizedProduct quantized;
  QuantizedRows quantized_rows;
  SplitNorm norm;
  FusedNorm fused_norm;
  Pass pass;
};

// A CTA's kCtaTiles by some rows. Both may reach past the end.
struct WorkTile {
  int first_tile, first_row;
};

// A buffer of the pipeline has kBlockBytes of room for each tile's weights, and then 128 bytes of
// each row: one K tile.
inline constexpr int kRowsOffset = kCtaTiles * kBlockBytes;
inline constexpr int kScalesOffset = kRowsOffset / 2;  // codes take at most half of their room

template <int kRows, int kBufferBytes = kRowsOffset + kRows * kBlockRowBytes>
using GemmPipeline = Pipeline<(192 << 10) / kBufferBytes, kBufferBytes, kClusterCtas>;

// The producer's TMA loads for a work tile.
template <int kRows>
class TileLoads {
 public:
  using Cursor = typename GemmPipeline<kRows>::Cursor;

  __device__ __forceinline__ TileLoads(const GemmArguments& arguments, Cursor& next, WorkTile tile)
      : arguments_(arguments), next_(next), tile_(tile) {}

 protected:
  // Starts on the next buffer with the rows' K tile `index`, from a plane of the inputs. Each CTA
  // of the cluster multicasts its share of them.
  __device__ __forceinline__ void load_rows(int index, int plane, int tile_bytes) const {
    const int share = blockIdx.x % kClusterCtas * (kRows / kClusterCtas);
    next_.claim(kCtaTiles * tile_bytes + kRows * kBlockRowBytes);
    ptx::tma_load_multicast<kClusterCtas>(
        next_.data() + kRowsOffset + share * kBlockRowBytes, arguments_.inputs,
        {index * kBlockColumns, tile_.first_row + share, plane}, next_.full());
  }

  // `from` counts bytes of a tile, and `to` bytes of the buffer. The CTAs that want these weights
  // run together, while the rows are wanted again by every wave, so the weights leave L2 first.
  __device__ __forceinline__ void load_weights(const CUtensorMap& map, int from, int to) const {
    ptx::tma_load(next_.data() + to, map, int3{from / 8, tile_.first_tile, 0}, next_.full(),
                  ptx::evict_first_policy());
  }

  // All CTAs reach their epilogues at once, which memory could not keep up with. So the last K
  // tiles each bring a few rows of the residual into L2.
  __device__ __forceinline__ void prefetch_residual(int k_tiles_left) const {
    const int row = k_tiles_left * kPrefetchedRows;
    if (arguments_.op.epilogue != Epilogue::kAddResidual || row >= kRows) return;
    ptx::tma_prefetch(arguments_.residual,
                      {tile_.first_tile * kTilePairs, tile_.first_row + row, 0});
  }

  const GemmArguments& arguments_;
  Cursor& next_;
  const WorkTile tile_;
};

// The factors by which a work tile's rows are multiplied in the end: the scales of quantised
// inputs, or what is left of a split norm. A spare warp fetches them to shared memory during the
// mainloop.
template <int kRows>
class RowScales {
 public:
  __device__ __forceinline__ static bool needed(const GemmArguments& arguments) {
    return arguments.quantized || arguments.norm.finishes;
  }

  // One thread calls it, ahead of a barrier.
  __device__ __forceinline__ void set_up() {
    ptx::mbarrier_init(ptx::shared_address(&full_), 32);
    ptx::mbarrier_init(ptx::shared_address(&empty_), kConsumerThreads);
  }

  // `phase` alternates with the CTA's work tiles.
  __device__ __forceinline__ void fill(const GemmArguments& arguments, WorkTile tile,
                                       uint32_t phase) {
    const int row = tile.first_row + 2 * lane_index();
    float2 scales[kLanePairs];
    if (arguments.quantized) {
      add_parts(arguments.quantized_rows.scales + row, 1, 0, scales);
    } else {
      add_parts(arguments.norm.squares + row, arguments.op.matrix.blocks,
                SplitNorm::pitch(arguments.pass), scales);

      const auto scale_of = [&](float squares) {
        return rsqrtf(squares * arguments.op.norm.inverse_size + arguments.op.norm.epsilon);
      };
#pragma unroll
      for (float2& two : scales) two = {scale_of(two.x), scale_of(two.y)};
    }
    wait_for_phase(ptx::shared_address(&empty_), phase ^ 1);
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) scales_[32 * i + lane_index()] = scales[i];
    ptx::mbarrier_arrive(ptx::shared_address(&full_));
  }

  __device__ __forceinline__ void apply(float (&sums)[kRows / 2], uint32_t phase) {
    wait_for_phase(ptx::shared_address(&full_), phase);
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 4) {
      const auto [even, odd] = scales_[i + lane_index() % 4];
      sums[i] *= even, sums[i + 1] *= odd, sums[i + 2] *= even, sums[i + 3] *= odd;
    }
    ptx::mbarrier_arrive(ptx::shared_address(&empty_));
  }

 private:
  static constexpr int kLanePairs = kRows / 64;

  // Of [part][row], over the parts.
  __device__ __forceinline__ static void add_parts(const float* first, int parts, int pitch,
                                                   float2 (&totals)[kLanePairs]) {
#pragma unroll
    for (float2& total : totals) total = {0, 0};
#pragma unroll(8 / kLanePairs)
    for (int done = 0; done < parts; ++done, first += pitch) {
#pragma unroll
      for (int i = 0; i < kLanePairs; ++i) {
        const float2 part = __ldcg(reinterpret_cast<const float2*>(first + 64 * i));
        totals[i] = {totals[i].x + part.x, totals[i].y + part.y};
      }
    }
  }

  float2 scales_[kRows / 2];  // of an even row and the next
  uint64_t full_, empty_;
};

}  // namespace warpfuse::cuda
