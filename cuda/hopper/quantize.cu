// From a Linear's inputs to QuantizedRows, with a CTA for each row.
#include "cuda/pass/kernels.h"
#include "cuda/pass/launch.cuh"
#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/stages/norm.cuh"
#include "cuda/stages/reduce.cuh"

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
  if (quantizer.codes == Codes::kFp8) return {ptx::pack_e4m3(x), 0};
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
    quantize_normed(const __grid_constant__ LinearOp op, const __grid_constant__ Workspace space,
                    const RowQuantizer quantizer, const QuantizedRows to) {
  if constexpr (kCompiledForHopper) {
    __shared__ float2 warp_sums[kNormWarps];
    const RowNorm<kQuads> norm(op, space);
    wait_for_earlier_kernels();
    float4 x[kQuads] = {};
    float largest = 0;
    float total = 0;
    Settled handoff;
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
    const float scale = quantizer.scale(largest_in_cta(largest), total / space.hidden_size);
    const float inverse = 1 / scale;

    const size_t high_lines = static_cast<size_t>(gridDim.x) * space.hidden_pitch;
    uint8_t* line = to.codes + static_cast<size_t>(blockIdx.x) * space.hidden_pitch;
    uint64_t spans = 0;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const auto [low, high] = encode(quantizer, x[i], inverse);
      uint8_t* run = line + norm.column(i) / kRunColumns * kRunColumns;
      store_reordered(norm.exists(i), run, low);
      if (!quantizer.keeps_outliers) continue;
      store_reordered(norm.exists(i), run + high_lines, high);
      if (norm.exists(i) && high != 0) spans |= uint64_t{1} << norm.column(i) / kSpanColumns;
    }
    if (quantizer.keeps_outliers)
      spans = reduce_cta(spans, [](uint64_t a, uint64_t b) { return a | b; });
    if (threadIdx.x == 0) to.scales[blockIdx.x] = scale, to.outlier_spans[blockIdx.x] = spans;
  }
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_plain(const T* inputs, const int pitch, const RowQuantizer quantizer,
                   const QuantizedRows to) {
  if constexpr (kCompiledForHopper) {
    using Two = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    struct alignas(16) Run {
      Two pairs[kRunColumns / 2];
    };
    const size_t start = static_cast<size_t>(blockIdx.x) * pitch;
    const auto column = [&](int i) { return (i * blockDim.x + threadIdx.x) * kRunColumns; };
    wait_for_earlier_kernels();
    Run runs[kThreadRuns] = {};
#pragma unroll
    for (int i = 0; i < kThreadRuns; ++i) {
      if (column(i) < pitch) runs[i] = *reinterpret_cast<const Run*>(inputs + start + column(i));
    }
    Two largest{};
#pragma unroll
    for (const Run& run : runs) {
#pragma unroll
      for (const Two pair : run.pairs) largest = __hmax2_nan(largest, __habs2(pair));
    }
    const float scale =
        quantizer.scale(largest_in_cta(ptx::larger_magnitude(largest.x, largest.y)), 0);
    const float inverse = 1 / scale;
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

void launch_quantize(const PrefillContext& context, const PrefillOp& op, const Pass& pass) {
  const int pitch = op.linear.matrix.padded_inputs();
  if (op.linear.has_norm()) {
    return with_norm_width(pitch, [&]<int kQuads>() {
      launch_early(context, quantize_normed<kQuads>, {pass.row_count, kNormThreads}, op.linear,
                   context.space, op.quantized.inputs, context.quantized_rows);
    });
  }
  const int threads = round_up(pitch / (kThreadRuns * kRunColumns), 32);
  with_16_bit_type(context.precision, [&]<class T>() {
    launch_early(context, quantize_plain<T>, {pass.row_count, threads},
                 static_cast<const T*>(op.linear.input), pitch, op.quantized.inputs,
                 context.quantized_rows);
  });
}

}  // namespace warpfuse::cuda
