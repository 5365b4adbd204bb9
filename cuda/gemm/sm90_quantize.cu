// From a Linear's inputs to QuantizedRows, with a CTA for each row.
#include "cuda/common/launch.cuh"
#include "cuda/common/norm.cuh"
#include "cuda/common/ptx/math.cuh"
#include "cuda/common/ptx/shared.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/gemm/gemm.h"

namespace warpfuse::cuda {
namespace {

constexpr int kRunColumns = 16;  // within which the codes are reordered
constexpr int kThreadRuns = 4;
constexpr int kMaxThreads = kMaxQuantizedInputs / (kThreadRuns * kRunColumns);

// The codes of four values.
struct Words {
  uint32_t low, high;
};

[[maybe_unused]] __device__ __forceinline__ Words encode(const RowQuantizer& quantizer, float4 x,
                                                         float inverse) {
  x = {x.x * inverse, x.y * inverse, x.z * inverse, x.w * inverse};
  if (quantizer.type == QuantType::kFp8) return {ptx::pack_e4m3(x), 0};
  Words words{0, 0};
  int shift = 0;
#pragma unroll
  for (const float value : {x.x, x.y, x.z, x.w}) {
    const int level = static_cast<int>(quantizer.integer_level(value));
    words.low |= (level & 0xff) << shift;
    words.high |= ((level + 128) >> 8 & 0xff) << shift;  // the low byte is signed
    shift += 8;
  }
  return words;
}

// Four lanes hold a run in its own order, and swap halves of their words.
[[maybe_unused]] __device__ __forceinline__ void store_reordered(bool wanted, uint8_t* run,
                                                                 uint32_t word) {
  const int quad = lane_index() % 4;
  const uint32_t other = __shfl_xor_sync(kAllLanes, word, 2);
  const uint32_t reordered = __byte_perm(word, other, quad < 2 ? 0x5410 : 0x3276);
  if (wanted) reinterpret_cast<uint32_t*>(run)[quad % 2 * 2 + quad / 2] = reordered;
}

template <int kQuads>
__global__ void __launch_bounds__(kNormThreads)
    quantize_normed(const __grid_constant__ LinearOp op, const RowQuantizer quantizer,
                    const QuantizedRows to) {
  if constexpr (kCompiledForSm90) {
    __shared__ float2 warp_sums[kNormWarps];
    const RowNorm<kQuads> norm(op);
    grid_dependency_sync();

    // Normalise into registers, and find the largest and the mean magnitude
    float4 x[kQuads] = {};
    float largest = 0;
    float total = 0;
    KernelBoundary handoff;
    norm.template for_each_quad<ptx::NamedBarrier<0, kNormThreads>>(
        blockIdx.x, warp_sums, handoff, [&](int i, float4 quad) {
          x[i] = quad;
#pragma unroll
          for (const float value : {quad.x, quad.y, quad.z, quad.w}) {
            largest = ptx::larger_magnitude(largest, value);
            total += fabsf(value);
          }
        });
    if (quantizer.keeps_outliers) total = reduce_cta(total, [](float a, float b) { return a + b; });
    const float scale = quantizer.scale(largest_in_cta(largest), total / op.norm.size);
    const float inverse = 1 / scale;

    // Quantise, and note the K tiles that have outliers
    const int pitch = op.matrix.padded_inputs();
    const size_t high_plane = static_cast<size_t>(gridDim.x) * pitch;
    uint8_t* row = to.codes + static_cast<size_t>(blockIdx.x) * pitch;
    uint64_t tiles = 0;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const auto [low, high] = encode(quantizer, x[i], inverse);
      uint8_t* run = row + norm.column(i) / kRunColumns * kRunColumns;
      store_reordered(norm.exists(i), run, low);
      if (!quantizer.keeps_outliers) continue;
      store_reordered(norm.exists(i), run + high_plane, high);
      if (norm.exists(i) && high != 0) tiles |= uint64_t{1} << norm.column(i) / kByteTileColumns;
    }
    if (quantizer.keeps_outliers)
      tiles = reduce_cta(tiles, [](uint64_t a, uint64_t b) { return a | b; });
    if (threadIdx.x == 0) to.scales[blockIdx.x] = scale, to.outlier_tiles[blockIdx.x] = tiles;
  }
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_plain(const T* inputs, const int pitch, const RowQuantizer quantizer,
                   const QuantizedRows to) {
  if constexpr (kCompiledForSm90) {
    using Two = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    struct alignas(16) Run {
      Two pairs[kRunColumns / 2];
    };
    const size_t start = static_cast<size_t>(blockIdx.x) * pitch;
    const auto column = [&](int i) { return (i * blockDim.x + threadIdx.x) * kRunColumns; };
    grid_dependency_sync();

    // Read the row once, into registers
    Run runs[kThreadRuns] = {};
#pragma unroll
    for (int i = 0; i < kThreadRuns; ++i) {
      if (column(i) < pitch) runs[i] = *reinterpret_cast<const Run*>(inputs + start + column(i));
    }

    // Find its largest magnitude, two at a time
    Two largest{};
#pragma unroll
    for (const Run& run : runs) {
#pragma unroll
      for (const Two pair : run.pairs) largest = __hmax2_nan(largest, __habs2(pair));
    }
    const float scale =
        quantizer.scale(largest_in_cta(ptx::larger_magnitude(largest.x, largest.y)), 0);
    const float inverse = 1 / scale;

    // Quantise, in the order of the weights' codes
#pragma unroll
    for (int i = 0; i < kThreadRuns; ++i) {
      if (column(i) >= pitch) break;
      const auto word = [&](int t) {
        const Two left = runs[i].pairs[t];
        const Two right = runs[i].pairs[t + 4];
        return encode(quantizer, {left.x, left.y, right.x, right.y}, inverse).low;
      };
      *reinterpret_cast<uint4*>(to.codes + start + column(i)) = {word(0), word(1), word(2),
                                                                 word(3)};
    }
    if (threadIdx.x == 0) to.scales[blockIdx.x] = scale;
  }
}

}  // namespace

void prepare_sm90_quantize(const PassContext& context) {
  for (int width = kNormSweep; width <= kMaxHiddenSize; width *= 2)
    with_norm_width(width, [&]<int kQuads>() { load_kernel(quantize_normed<kQuads>); });
  with_16_bit_type(context.dtype, [&]<class T>() { load_kernel(quantize_plain<T>); });
}

void launch_sm90_quantize(const PassContext& context, const PassOp& op, const Pass& pass) {
  const int pitch = op.linear.matrix.padded_inputs();
  if (op.linear.has_norm()) {
    return with_norm_width(pitch, [&]<int kQuads>() {
      launch_dependent(context, quantize_normed<kQuads>, {pass.row_count, kNormThreads}, op.linear,
                       op.quantized.inputs, context.quantized_rows);
    });
  }
  const int threads = round_up(pitch / (kThreadRuns * kRunColumns), 32);
  with_16_bit_type(context.dtype, [&]<class T>() {
    launch_dependent(context, quantize_plain<T>, {pass.row_count, threads},
                     static_cast<const T*>(op.linear.input), pitch, op.quantized.inputs,
                     context.quantized_rows);
  });
}

}  // namespace warpfuse::cuda
