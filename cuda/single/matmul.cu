// A product in true FP32, from tiles in registers. Each output is summed over the inputs in their
// order, so it does not depend on the tile or on the other rows.
#include "cuda/ptx/copy.cuh"
#include "cuda/single/any_type.cuh"
#include "cuda/single/kernels.h"

namespace warpfuse::cuda {
namespace {

// A warp's lanes lie 4 by 8, and each has some quads of rows by some quads of columns.
template <int kWarpsDown, int kWarpsAcross_, int kRowQuads_, int kColumnQuads_, int kDepth_,
          int kStages_>
struct Shape {
  static constexpr int kWarpsAcross = kWarpsAcross_;
  static constexpr int kRowQuads = kRowQuads_;
  static constexpr int kColumnQuads = kColumnQuads_;
  static constexpr int kDepth = kDepth_;  // inputs of a stage
  static constexpr int kStages = kStages_;
  static constexpr int kThreads = 32 * kWarpsDown * kWarpsAcross;
  static constexpr int kRows = kWarpsDown * kRowQuads * 16;
  static constexpr int kColumns = kWarpsAcross * kColumnQuads * 32;
};

// kLines rows of x or of the weights, on their way through shared memory. There a stage of them
// lies as [input][line], whichever way the array does, since they are copied a float at a time.
template <class S, int kLines>
class Operand {
 public:
  static constexpr int kPitch = kLines + 4;  // padded across banks
  static constexpr int kStageFloats = S::kDepth * kPitch;

  __device__ __forceinline__ Operand(const TensorView& array, int first_line, float* stages)
      : array_(array), stages_(stages) {
    const bool by_rows = array.column_stride == 1;
    const int line = by_rows ? threadIdx.x / kSweepInputs : threadIdx.x % kSweepLines;
    const int input = by_rows ? threadIdx.x % kSweepInputs : threadIdx.x / kSweepLines;
    from_ = reinterpret_cast<const float*>(array.data) + (first_line + line) * array.row_stride +
            input * array.column_stride;
    to_ = ptx::shared_address(stages + input * kPitch + line);
    own_lines_ = array.rows - first_line - line;
    own_inputs_ = array.columns - input;
  }

  // The next kDepth inputs. Unless `kWhole`, some of them or of the lines may not exist.
  template <bool kWhole>
  __device__ __forceinline__ void request(int stage) {
#pragma unroll
    for (int input = 0; input < S::kDepth; input += kSweepInputs) {
#pragma unroll
      for (int line = 0; line < kLines; line += kSweepLines) {
        ptx::copy_4(to_ + 4 * (stage * kStageFloats + input * kPitch + line),
                    from_ + line * array_.row_stride,
                    kWhole || (line < own_lines_ && input < own_inputs_));
      }
      from_ += kSweepInputs * array_.column_stride;
    }
    own_inputs_ -= S::kDepth;
  }

  // A lane's quads lie `spacing` lines apart.
  template <int kCount>
  __device__ __forceinline__ void load(float (&values)[kCount], int stage, int input, int first,
                                       int spacing) const {
    const float* from = stages_ + stage * kStageFloats + input * kPitch + first;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const auto [x, y, z, w] = *reinterpret_cast<const float4*>(from + i / 4 * spacing);
      values[i] = x, values[i + 1] = y, values[i + 2] = z, values[i + 3] = w;
    }
  }

 private:
  static constexpr int kSweepInputs = 8;
  static constexpr int kSweepLines = S::kThreads / kSweepInputs;

  const TensorView& array_;
  const float* stages_;
  const float* from_;
  uint32_t to_;
  int own_lines_, own_inputs_;  // that exist from this thread's next one on
};

struct MatmulArguments {
  TensorView x, weights, bias;
  ops::Target y;
};

template <class S>
class Matmul {
  using Rows = Operand<S, S::kRows>;
  using Columns = Operand<S, S::kColumns>;

 public:
  static constexpr size_t kSharedBytes =
      sizeof(float) * S::kStages * (Rows::kStageFloats + Columns::kStageFloats);

  __device__ __forceinline__ Matmul(const MatmulArguments& call, float* shared)
      : call_(call),
        rows_(call.x, first_row_, shared),
        columns_(call.weights, first_column_, shared + S::kStages * Rows::kStageFloats) {}

  // Each input's values are loaded during the one before, across the barrier too.
  __device__ __forceinline__ void run() {
    const int inputs = call_.x.columns;
#pragma unroll 1
    for (int stage = 0; stage < S::kStages - 1; ++stage) request(stage, inputs - stage * S::kDepth);
    wait_for_stage();
    Values values[2];
    load(values[0], 0, 0);
    int stage = 0;
    int free_stage = S::kStages - 1;
#pragma unroll 1
    for (int left = inputs; left > 0; left -= S::kDepth) {
      request(free_stage, left - (S::kStages - 1) * S::kDepth);
#pragma unroll
      for (int input = 0; input < S::kDepth; ++input) {
        if (input == S::kDepth - 1) {
          wait_for_stage();
          free_stage = stage;
          if (++stage == S::kStages) stage = 0;
        }
        load(values[(input + 1) % 2], stage, (input + 1) % S::kDepth);
        multiply(values[input % 2]);
      }
    }
    finish();
  }

 private:
  static constexpr int kOwnRows = 4 * S::kRowQuads;
  static constexpr int kOwnColumns = 4 * S::kColumnQuads;

  struct Values {
    float rows[kOwnRows], columns[kOwnColumns];
  };

  // Shared memory serves a quad twice as fast if lanes that differ in bit 0 or 1 want the same one.
  __device__ __forceinline__ static int own_row() {
    const int lane = lane_index();
    return warp_index() / S::kWarpsAcross * S::kRowQuads * 16 + (lane / 16 * 2 + lane / 2 % 2) * 4;
  }
  __device__ __forceinline__ static int own_column() {
    const int lane = lane_index();
    return warp_index() % S::kWarpsAcross * S::kColumnQuads * 32 +
           (lane / 4 % 4 * 2 + lane % 2) * 4;
  }

  __device__ __forceinline__ void request(int stage, int inputs_left) {
    if (inside_ && inputs_left >= S::kDepth) {
      rows_.template request<true>(stage), columns_.template request<true>(stage);
    } else if (inputs_left > 0) {
      rows_.template request<false>(stage), columns_.template request<false>(stage);
    }
    ptx::commit_copies();
  }

  __device__ __forceinline__ static void wait_for_stage() {
    ptx::wait_copies<S::kStages - 2>();
    __syncthreads();
  }

  __device__ __forceinline__ void load(Values& values, int stage, int input) const {
    rows_.load(values.rows, stage, input, own_row(), 16);
    columns_.load(values.columns, stage, input, own_column(), 32);
  }

  // Back and forth, so that each product has an operand in common with the one before.
  __device__ __forceinline__ void multiply(const Values& values) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int step = 0; step < kOwnColumns; ++step) {
        const int j = i % 2 == 0 ? step : kOwnColumns - 1 - step;
        sums_[i][j] = fmaf(values.rows[i], values.columns[j], sums_[i][j]);
      }
    }
  }

  __device__ __forceinline__ void finish() const {
    const ops::Target& y = call_.y;
#pragma unroll
    for (int j = 0; j < kOwnColumns; j += 4) {
      const int column = first_column_ + own_column() + j / 4 * 32;
      const int count = call_.weights.rows - column;
      const bool whole = count >= 4 && is_aligned(y.data, 4 * y.row_stride);
      float bias[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) bias[k] = element_or(call_.bias, column + k, 0);
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const int row = first_row_ + own_row() + i / 4 * 16 + i % 4;
        float* to = reinterpret_cast<float*>(y.data) + row * y.row_stride + column;
        const auto result = [&](int k) { return sums_[i][j + k] + bias[k]; };
        if (row >= call_.x.rows) continue;
        if (whole) store_quad(to, {result(0), result(1), result(2), result(3)});
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          if (!whole && k < count) to[k] = result(k);
        }
      }
    }
  }

  const MatmulArguments& call_;
  const int across_ = ceil_div<int>(call_.weights.rows, S::kColumns);
  const int first_row_ = blockIdx.x / across_ * S::kRows;
  const int first_column_ = blockIdx.x % across_ * S::kColumns;
  const bool inside_ =
      first_row_ + S::kRows <= call_.x.rows && first_column_ + S::kColumns <= call_.weights.rows;
  Rows rows_;
  Columns columns_;
  float sums_[kOwnRows][kOwnColumns] = {};
};

template <class S>
__global__ void __launch_bounds__(S::kThreads, 2)
    matmul(const __grid_constant__ MatmulArguments call) {
  extern __shared__ __align__(16) float shared[];
  Matmul<S>(call, shared).run();
}

template <class S>
void launch(const SingleContext& context, const ops::LinearCall& call, const TensorView& weights) {
  const int ctas = ceil_div<int>(call.x.rows, S::kRows) * ceil_div<int>(weights.rows, S::kColumns);
  allow_shared_memory(reinterpret_cast<const void*>(matmul<S>), Matmul<S>::kSharedBytes);
  matmul<S><<<ctas, S::kThreads, Matmul<S>::kSharedBytes, context.stream>>>(
      {call.x, weights, call.bias, call.y});
}

template <class S>
constexpr MatmulTile kTile{S::kRows, S::kColumns, launch<S>};

}  // namespace

std::span<const MatmulTile> matmul_tiles() {
  static constexpr MatmulTile kTiles[] = {kTile<Shape<4, 2, 2, 2, 16, 3>>,
                                          kTile<Shape<2, 2, 2, 2, 16, 4>>,
                                          kTile<Shape<2, 2, 1, 1, 32, 4>>};
  return kTiles;
}

}  // namespace warpfuse::cuda
