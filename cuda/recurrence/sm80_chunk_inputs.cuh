// The first step of the chunked delta rule: all that does not depend on the state, for every chunk
// at once.
#pragma once

#include "cuda/common/ptx/shared.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/recurrence/chunk.cuh"

namespace warpfuse::cuda {

inline constexpr int kChunkInputThreads = 256;

// A CTA takes a chunk of one key head, or of two value heads.
template <class T>
class ChunkInputs {
 public:
  struct Shared {
    union alignas(kBlockRowBytes) {
      std::byte heads[2][2][kPanelBytes];                 // Q and K
      float products[2][kChunkTokens][kChunkTokens + 8];  // Q Kᵀ and K Kᵀ, padded across banks
    };
    StepSizes sizes[kChunkInputThreads / kChunkTokens][kChunkTokens];
  };

  __device__ __forceinline__ ChunkInputs(const ChunkArguments<T>& arguments, QueryTile chunk,
                                         Shared& shared)
      : arguments_(arguments),
        op_(arguments.op),
        first_(arguments.pass.rows[chunk.first_row]),
        rows_(chunk.rows),
        shared_(shared) {}

  __device__ __forceinline__ void run(int item) const {
    const bool has_values = item >= op_.shape.key_heads;
    const int head =
        has_values ? 2 * (item - op_.shape.key_heads) + half() : item * op_.group.value;
    if (head < op_.shape.value_heads) convolve_head(head, has_values ? 2 : half());
    if (has_values) return;
    __syncthreads();
    multiply_by_keys();

    // The products serve all value heads of the key head. A thread takes a column of one of them
    constexpr int kHeads = kChunkInputThreads / kChunkTokens;
#pragma unroll 1
    for (int first = 0; first < op_.group.value; first += kHeads) {
      const int member = first + threadIdx.x / kChunkTokens;
      __syncthreads();
      if (member < op_.group.value) find_step_sizes(head + member);
      __syncthreads();
      if (member < op_.group.value) solve(head + member);
    }
  }

 private:
  static constexpr int kHalfThreads = kChunkInputThreads / 2;
  static constexpr int kThreadRows = kChunkTokens * kHeadOctets / kHalfThreads;

  __device__ __forceinline__ static int half() { return threadIdx.x / kHalfThreads; }
  __device__ __forceinline__ static int column() { return thread_index() % kChunkTokens; }

  // By half of the CTA. A thread takes eight channels of a few consecutive rows.
  __device__ __forceinline__ void convolve_head(int head, int part) const {
    const int element = threadIdx.x % kHeadOctets * 8;
    const int start = threadIdx.x % kHalfThreads / kHeadOctets * kThreadRows;
    constexpr int kHistory = kConvolutionTaps - 1;
    const OctetInputs<T> channels(op_, first_, head, part * kDeltaSize + element);
    Octet<T> inputs[kHistory + kThreadRows];
#pragma unroll
    for (int i = kHistory + kThreadRows - 1; i >= 0; --i) {
      const int offset = min(start + i - kHistory, rows_ - 1);
      inputs[i] = i < kHistory ? channels.at(offset) : channels.in_pass(offset);
    }
    const auto [channel, exists] = channels.channel();
    float4 taps[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) taps[i] = exists ? __ldg(op_.convolution + channel + i) : float4{};

    T* const to = arguments_.head_of(first_.residual + start, head, part) + element;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      float results[8];
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        results[i] = convolve<T>(taps[i], [&](int j) { return inputs[row + j][i]; });
        squares = fmaf(results[i], results[i], squares);
      }
      const float scale = part == 2 ? 1 : rsqrtf(sum_lanes<kHeadOctets>(squares) + kDeltaEpsilon);
      const auto octet = Octet<T>::of([&](int i) { return results[i] * scale; });
      if (start + row < rows_)
        *reinterpret_cast<Octet<T>*>(to + row * arguments_.head_pitch()) = octet;
      if (part == 2) continue;
      std::byte* panel = shared_.heads[part][element / kBlockColumns];
      *reinterpret_cast<Octet<T>*>(
          panel + 2 * index_in_block(start + row, element % kBlockColumns)) = octet;
    }
  }

  // A warp takes 16 rows of Q or of K.
  __device__ __forceinline__ void multiply_by_keys() const {
    const int own_block = warp_index() % kChunkBlocks;
    const auto block_of = [&](int part, int step, int block) {
      return ptx::shared_address(shared_.heads[part][step / kBlockSteps]) + block * kBlockBytes;
    };
    float sums[kChunkBlocks][2][4] = {};
#pragma unroll
    for (int step = 0; step < kDeltaSteps; ++step) {
      const auto rows = ptx::load_fragment(block_of(half(), step, own_block), step % kBlockSteps);
#pragma unroll
      for (int block = 0; block < kChunkBlocks; ++block)
        ptx::mma<T>(sums[block], rows,
                    ptx::load_b_fragment(block_of(1, step, block), step % kBlockSteps));
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kChunkBlocks * 4; ++i) {
      const float* pair = sums[i / 4][i / 2 % 2] + i % 2 * 2;
      float* row = shared_.products[half()][own_block * kBlockRows + i % 2 * 8 + lane_index() / 4];
      store_pair(row + i / 2 * 8 + lane_index() % 4 * 2, pair[0], pair[1]);
    }
  }

  // A row past the chunk's end changes nothing.
  __device__ __forceinline__ void find_step_sizes(int head) const {
    const int row = first_.residual + column();
    shared_.sizes[threadIdx.x / kChunkTokens][column()] =
        column() < rows_
            ? StepSizes::of(op_.decay[head], op_.b.row<T>(row)[head], op_.a.row<T>(row)[head])
            : StepSizes{1, 0};
  }

  // Column j of W and of P, by forward substitution. The decays factor out of the inverse, and are
  // running products, so no difference of large logarithms loses digits.
  __device__ __forceinline__ void solve(int head) const {
    const int j = column();
    if (j >= rows_) return;
    const StepSizes* sizes = shared_.sizes[threadIdx.x / kChunkTokens];
    const size_t place = arguments_.place_of(first_.residual + j, head);
    auto* to = reinterpret_cast<Octet<T>*>(arguments_.triangles + place * 2 * kChunkTokens);
    float x[kChunkTokens];
    float from_start = 1, since_j = 0;
    const auto solve_rows = [&]<int kFirst>() {
      float w[8], p[8];
#pragma unroll
      for (int i = kFirst; i < kFirst + 8; ++i) {
        const auto* overlaps = reinterpret_cast<const float4*>(shared_.products[1][i]);
        float4 sums = {};
#pragma unroll
        for (int m = 0; m < kFirst + 8; m += 4) {
          if (m >= i) continue;
          const float4 four = overlaps[m / 4];
          sums.x = fmaf(four.x, x[m], sums.x);
          if (m + 1 < i) sums.y = fmaf(four.y, x[m + 1], sums.y);
          if (m + 2 < i) sums.z = fmaf(four.z, x[m + 2], sums.z);
          if (m + 3 < i) sums.w = fmaf(four.w, x[m + 3], sums.w);
        }
        const auto [decay, beta] = sizes[i];
        x[i] = beta * ((i == j ? 1 : 0) - ((sums.x + sums.y) + (sums.z + sums.w)));
        from_start *= i <= j ? decay : 1;
        since_j = i == j ? 1 : since_j * decay;
        w[i - kFirst] = since_j * x[i];
        p[i - kFirst] = since_j * shared_.products[0][i][j];
      }
      to[kFirst / 8] = Octet<T>::of([&](int i) { return w[i]; });
      to[(kChunkTokens + kFirst) / 8] = Octet<T>::of([&](int i) { return p[i]; });
    };
    [&]<int... kOctets>(std::integer_sequence<int, kOctets...>) {
      (solve_rows.template operator()<8 * kOctets>(), ...);
    }(std::make_integer_sequence<int, kChunkTokens / 8>());
    arguments_.decays[place] = {from_start, since_j};
  }

  const ChunkArguments<T>& arguments_;
  const RecurrenceOp& op_;
  const Row first_;
  const int rows_;
  Shared& shared_;
};

}  // namespace warpfuse::cuda
