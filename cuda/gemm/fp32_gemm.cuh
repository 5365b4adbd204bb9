// The product in true FP32: register tiles, without tensor cores. Each output is summed over K in
// order, so it does not depend on the tile or on the other rows.
//
// A Problem says where the weights lie and what becomes of the sums:
//
//   x                 a TensorView of [rows, inputs] in FP32
//   weights           what its Loader<Tile> is made from: a StridedLoader or an ElementLoader
//   outputs()
//   epilogue(output)  gives `finish(row, sums, squares)` for four outputs from that one on, where
//                     `squares` is the sum of those of the row's inputs
#pragma once

#include "core/tensor.h"
#include "cuda/common/handles.h"
#include "cuda/common/limits.h"
#include "cuda/common/pass.h"
#include "cuda/common/ptx/copy.cuh"

namespace warpfuse::cuda {

// A warp's lanes lie 4 by 8, and each has some quads of rows by some quads of columns.
template <int kWarpsDown, int kWarpsAcross_, int kRowQuads_, int kColumnQuads_, int kDepth_,
          int kBuffers_>
struct Fp32Tile {
  static constexpr int kWarpsAcross = kWarpsAcross_;
  static constexpr int kRowQuads = kRowQuads_;
  static constexpr int kColumnQuads = kColumnQuads_;
  static constexpr int kDepth = kDepth_;  // the K tile
  static constexpr int kBuffers = kBuffers_;
  static constexpr int kThreads = 32 * kWarpsDown * kWarpsAcross;
  static constexpr int kRows = kWarpsDown * kRowQuads * 16;
  static constexpr int kColumns = kWarpsAcross * kColumnQuads * 32;

  // In shared memory a K tile of either operand lies as [input][row], padded across banks.
  WARPFUSE_HOST_DEVICE static constexpr int pitch(int rows) { return rows + 4; }
  static constexpr size_t kSharedBytes =
      sizeof(float) * kBuffers * kDepth * (pitch(kRows) + pitch(kColumns));

  // With one copy by each thread, a CTA loads so many inputs of so many rows.
  static constexpr int kCopyInputs = 8;
  static constexpr int kCopyRows = kThreads / kCopyInputs;
};

using SmallFp32Tile = Fp32Tile<2, 2, 1, 1, 32, 4>;

// Copies kRows of an FP32 array by cp.async, a float at a time, so either of its axes may be dense.
template <class Tile, int kRows>
class StridedLoader {
 public:
  __device__ __forceinline__ StridedLoader(const TensorView& array, int first_row, float* buffers)
      : array_(array) {
    const bool by_rows = array.column_stride == 1;
    const int row = by_rows ? threadIdx.x / Tile::kCopyInputs : threadIdx.x % Tile::kCopyRows;
    const int input = by_rows ? threadIdx.x % Tile::kCopyInputs : threadIdx.x / Tile::kCopyRows;
    from_ = reinterpret_cast<const float*>(array.data) + (first_row + row) * array.row_stride +
            input * array.column_stride;
    to_ = ptx::shared_address(buffers + input * kPitch + row);
    own_rows_ = array.rows - first_row - row;
    own_inputs_ = array.columns - input;
  }

  // The next K tile. Unless `kWhole`, some of its inputs or of the rows may not exist.
  template <bool kWhole>
  __device__ __forceinline__ void request(int buffer) {
#pragma unroll
    for (int input = 0; input < Tile::kDepth; input += Tile::kCopyInputs) {
#pragma unroll
      for (int row = 0; row < kRows; row += Tile::kCopyRows) {
        ptx::cp_async_4(to_ + 4 * ((buffer * Tile::kDepth + input) * kPitch + row),
                        from_ + row * array_.row_stride,
                        kWhole || (row < own_rows_ && input < own_inputs_));
      }
      from_ += Tile::kCopyInputs * array_.column_stride;
    }
    own_inputs_ -= Tile::kDepth;
  }

 private:
  static constexpr int kPitch = Tile::pitch(kRows);

  const TensorView& array_;
  const float* from_;
  uint32_t to_;
  int own_rows_, own_inputs_;  // that exist from this thread's next one on
};

// Takes weights in any layout through registers, from `weights(output, input)`. That must reach up
// to whole blocks on both sides.
template <class Tile, class Weights>
class ElementLoader {
 public:
  __device__ __forceinline__ ElementLoader(const Weights& weights, int first_output, float* buffers)
      : weights_(weights), first_output_(first_output), buffers_(buffers) {}

  template <bool kWhole>
  __device__ __forceinline__ void request(int buffer) {
    constexpr int kCount = Tile::kColumns * Tile::kDepth / Tile::kThreads;
    const auto output = [](int i) { return (i * Tile::kThreads + threadIdx.x) / Tile::kDepth; };
    const int input = threadIdx.x % Tile::kDepth;
    // All loads come first, so that they overlap
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = weights_(first_output_ + output(i), done_ + input);
    float* to = buffers_ + (buffer * Tile::kDepth + input) * Tile::pitch(Tile::kColumns);
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[output(i)] = values[i];
    done_ += Tile::kDepth;
  }

 private:
  static_assert(kBlockColumns % Tile::kColumns == 0 && kBlockColumns % Tile::kDepth == 0);

  const Weights& weights_;
  const int first_output_;
  float* const buffers_;
  int done_ = 0;
};

template <class Tile, class Problem>
class Fp32Gemm {
 public:
  __device__ __forceinline__ Fp32Gemm(const Problem& problem, float* shared)
      : problem_(problem),
        rows_(shared),
        columns_(shared + Tile::kBuffers * Tile::kDepth * Tile::pitch(Tile::kRows)),
        row_loader_(problem.x, first_row_, rows_),
        weight_loader_(problem.weights, first_column_, columns_) {}

  __device__ __forceinline__ void run() {
    // Fill the pipeline
    const int inputs = problem_.x.columns;
#pragma unroll 1
    for (int i = 0; i < Tile::kBuffers - 1; ++i) request(i, inputs - i * Tile::kDepth);
    wait_for_buffer();

    // Mainloop. Each input's values are loaded during the one before, across the barrier too
    Values values[2];
    load(values[0], 0, 0);
    int buffer = 0;
    int free_buffer = Tile::kBuffers - 1;
#pragma unroll 1
    for (int left = inputs; left > 0; left -= Tile::kDepth) {
      request(free_buffer, left - (Tile::kBuffers - 1) * Tile::kDepth);
#pragma unroll
      for (int input = 0; input < Tile::kDepth; ++input) {
        if (input == Tile::kDepth - 1) {
          wait_for_buffer();
          free_buffer = buffer;
          if (++buffer == Tile::kBuffers) buffer = 0;
        }
        load(values[(input + 1) % 2], buffer, (input + 1) % Tile::kDepth);
        multiply(values[input % 2]);
      }
    }

    // Epilogue
#pragma unroll
    for (int j = 0; j < kOwnColumns; j += 4) {
      const auto finish = problem_.epilogue(first_column_ + own_column() + j / 4 * 32);
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const int row = first_row_ + own_row() + i / 4 * 16 + i % 4;
        if (row < problem_.x.rows) finish(row, sums_[i] + j, squares_[i]);
      }
    }
  }

 private:
  static constexpr int kOwnRows = 4 * Tile::kRowQuads;
  static constexpr int kOwnColumns = 4 * Tile::kColumnQuads;

  struct Values {
    float rows[kOwnRows], columns[kOwnColumns];
  };

  // Shared memory serves a quad twice as fast if lanes that differ in bit 0 or 1 want the same one.
  __device__ __forceinline__ static int own_row() {
    const int lane = lane_index();
    return warp_index() / Tile::kWarpsAcross * Tile::kRowQuads * 16 +
           (lane / 16 * 2 + lane / 2 % 2) * 4;
  }
  __device__ __forceinline__ static int own_column() {
    const int lane = lane_index();
    return warp_index() % Tile::kWarpsAcross * Tile::kColumnQuads * 32 +
           (lane / 4 % 4 * 2 + lane % 2) * 4;
  }

  __device__ __forceinline__ void request(int buffer, int inputs_left) {
    if (inside_ && inputs_left >= Tile::kDepth) {
      row_loader_.template request<true>(buffer), weight_loader_.template request<true>(buffer);
    } else if (inputs_left > 0) {
      row_loader_.template request<false>(buffer), weight_loader_.template request<false>(buffer);
    }
    ptx::cp_async_commit();
  }

  __device__ __forceinline__ static void wait_for_buffer() {
    ptx::cp_async_wait<Tile::kBuffers - 2>();
    __syncthreads();
  }

  // A lane's quads lie `spacing` apart.
  template <int kCount>
  __device__ __forceinline__ static void load_quads(float (&values)[kCount], const float* from,
                                                    int spacing) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const auto [x, y, z, w] = *reinterpret_cast<const float4*>(from + i / 4 * spacing);
      values[i] = x, values[i + 1] = y, values[i + 2] = z, values[i + 3] = w;
    }
  }

  __device__ __forceinline__ void load(Values& values, int buffer, int input) const {
    const int index = buffer * Tile::kDepth + input;
    load_quads(values.rows, rows_ + index * Tile::pitch(Tile::kRows) + own_row(), 16);
    load_quads(values.columns, columns_ + index * Tile::pitch(Tile::kColumns) + own_column(), 32);
  }

  // Back and forth, so that each FMA has an operand in common with the one before.
  __device__ __forceinline__ void multiply(const Values& values) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int step = 0; step < kOwnColumns; ++step) {
        const int j = i % 2 == 0 ? step : kOwnColumns - 1 - step;
        sums_[i][j] = fmaf(values.rows[i], values.columns[j], sums_[i][j]);
      }
      squares_[i] = fmaf(values.rows[i], values.rows[i], squares_[i]);
    }
  }

  const Problem& problem_;
  const int across_ = ceil_div(problem_.outputs(), Tile::kColumns);
  const int first_row_ = blockIdx.x / across_ * Tile::kRows;
  const int first_column_ = blockIdx.x % across_ * Tile::kColumns;
  const bool inside_ = first_row_ + Tile::kRows <= problem_.x.rows &&
                       first_column_ + Tile::kColumns <= problem_.outputs();
  float* const rows_;
  float* const columns_;
  StridedLoader<Tile, Tile::kRows> row_loader_;
  typename Problem::template Loader<Tile> weight_loader_;
  float sums_[kOwnRows][kOwnColumns] = {};
  float squares_[kOwnRows] = {};  // compiled away unless the epilogue uses them
};

template <class Tile, class Problem>
__global__ void __launch_bounds__(Tile::kThreads, 2)
    fp32_gemm(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(16) float fp32_gemm_shared[];
  Fp32Gemm<Tile, Problem>(problem, fp32_gemm_shared).run();
}

template <class Tile, class Problem>
void launch_fp32_problem(const LaunchContext& context, const Problem& problem) {
  const int ctas =
      ceil_div<int>(problem.x.rows, Tile::kRows) * ceil_div(problem.outputs(), Tile::kColumns);
  allow_shared_memory(reinterpret_cast<const void*>(fp32_gemm<Tile, Problem>), Tile::kSharedBytes);
  fp32_gemm<Tile><<<ctas, Tile::kThreads, Tile::kSharedBytes, context.stream>>>(problem);
}

}  // namespace warpfuse::cuda
