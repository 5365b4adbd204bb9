// The factors by which a piece's rows are multiplied in the end: the scales of quantised inputs, or
// what is left of a split norm. A spare warp fetches them while the products run.
#pragma once

#include "cuda/hopper/gemm_stages.cuh"

namespace warpfuse::cuda {

// In shared memory.
template <int kRows>
class RowScales {
 public:
  __device__ __forceinline__ static bool needed(const GemmArguments& arguments) {
    return arguments.quantized || arguments.norm.finishes;
  }

  // One thread calls it, ahead of a barrier.
  __device__ __forceinline__ void set_up() {
    ptx::mbarrier_init(ptx::shared_address(&filled_), 32);
    ptx::mbarrier_init(ptx::shared_address(&emptied_), kConsumerThreads);
  }

  // `lap` is the parity of the CTA's earlier pieces.
  __device__ __forceinline__ void fill(const GemmArguments& arguments, Piece piece, uint32_t lap) {
    const int row = piece.first_row + 2 * lane_index();
    float2 scales[kLanePairs];
    if (arguments.quantized) {
      add_lines(arguments.quantized_rows.scales + row, 1, 0, scales);
    } else {
      add_lines(arguments.norm.squares + row, arguments.op.matrix.blocks,
                SplitNorm::pitch(arguments.pass), scales);
      const float share = 1.0F / static_cast<float>(arguments.space.hidden_size);
      const auto scale_of = [&](float squares) {
        return rsqrtf(squares * share + arguments.op.norm.epsilon);
      };
#pragma unroll
      for (float2& two : scales) two = {scale_of(two.x), scale_of(two.y)};
    }
    wait_for_phase(ptx::shared_address(&emptied_), lap ^ 1);
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) scales_[32 * i + lane_index()] = scales[i];
    ptx::mbarrier_arrive(ptx::shared_address(&filled_));
  }

  __device__ __forceinline__ void apply(float (&sums)[kRows / 2], uint32_t lap) {
    wait_for_phase(ptx::shared_address(&filled_), lap);
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 4) {
      const auto [even, odd] = scales_[i + lane_index() % 4];
      sums[i] *= even, sums[i + 1] *= odd, sums[i + 2] *= even, sums[i + 3] *= odd;
    }
    ptx::mbarrier_arrive(ptx::shared_address(&emptied_));
  }

 private:
  static constexpr int kLanePairs = kRows / 64;

  __device__ __forceinline__ static void add_lines(const float* first, int lines, int pitch,
                                                   float2 (&totals)[kLanePairs]) {
#pragma unroll
    for (float2& total : totals) total = {0, 0};
#pragma unroll(8 / kLanePairs)
    for (int line = 0; line < lines; ++line, first += pitch) {
#pragma unroll
      for (int i = 0; i < kLanePairs; ++i) {
        const float2 part = __ldcg(reinterpret_cast<const float2*>(first + 64 * i));
        totals[i] = {totals[i].x + part.x, totals[i].y + part.y};
      }
    }
  }

  float2 scales_[kRows / 2];  // of an even row and the next
  uint64_t filled_, emptied_;
};

}  // namespace warpfuse::cuda
