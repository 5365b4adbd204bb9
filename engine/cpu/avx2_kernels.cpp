#include "cpu/kernels.h"

#ifdef __x86_64__

#include <cpuid.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "cpu/avx2.h"

namespace warpfuse::cpu {
namespace {

using namespace avx2;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// 0 below -87 and e^88 above 88, the ends of the normal floats. NaN stays NaN.
WARPFUSE_AVX2 inline __m256 exponential(__m256 x) {
  constexpr float kLn2High = std::numbers::ln2_v<float>;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  x = _mm256_min_ps(splat(88), x);
  const __m256 twos = _mm256_round_ps(x * splat(std::numbers::log2e_v<float>),
                                      _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  __m256 rest = _mm256_fnmadd_ps(twos, splat(kLn2High), x);
  rest = _mm256_fnmadd_ps(twos, splat(kLn2Low), rest);
  __m256 series = splat(1.0F / 5040);  // Taylor's, within 1e-8 for |rest| <= ln(2) / 2
  for (const float factorial : {720.0F, 120.0F, 24.0F, 6.0F, 2.0F, 1.0F, 1.0F}) {
    series = _mm256_fmadd_ps(series, rest, splat(1 / factorial));
  }
  const __m256i power = _mm256_slli_epi32(_mm256_cvtps_epi32(twos + splat(127)), 23);
  return _mm256_andnot_ps(_mm256_cmp_ps(x, splat(-87), _CMP_LT_OQ),
                          series * _mm256_castsi256_ps(power));
}

// Attention.

// One head's softmax, a page at a time. Weights are relative to the highest score so far.
struct RunningSoftmax {
  float peak = -kInfinity;
  float total = 0;

  // Turns dot products into weights, and gives the factor by which earlier weights have shrunk.
  WARPFUSE_AVX2 float weigh(float* dots, Range tokens, float scale) {
    __m256 peaks = splat(peak);
    for (int token = tokens.begin; token < tokens.end; token += kLanes) {
      peaks = _mm256_max_ps(load(dots + token) * splat(scale), peaks);
    }
    const float old_peak = peak;
    for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);

    __m256 totals = splat(0);
    for (int token = tokens.begin; token < tokens.end; token += kLanes) {
      const __m256 weights = exponential(load(dots + token) * splat(scale) - splat(peak));
      store(weights, dots + token);
      totals += weights;
    }
    const float decay = std::exp(old_peak - peak);
    total *= decay;
    for (int lane = 0; lane < kLanes; ++lane) total += totals[lane];
    return decay;
  }
};

WARPFUSE_AVX2 void attend(const Queries& queries) {
  const int size = queries.head_size;
  RunningSoftmax softmax[kMaxQueryHeads];
  alignas(32) float sums[kMaxQueryHeads][kMaxHeadSize] = {};

  for (int index = queries.positions.begin / kPageTokens;
       index * kPageTokens < queries.positions.end; ++index) {
    const Range seen{std::max(queries.positions.begin - index * kPageTokens, 0),
                     std::min(queries.positions.end - index * kPageTokens, kPageTokens)};
    const Range panels{seen.begin / kPanelRows * kPanelRows, round_up(seen.end, kPanelRows)};
    const PackedMatrix keys = queries.pool->keys(queries.pages[index], queries.source);
    const PackedMatrix values = queries.pool->values(queries.pages[index], queries.source);
    alignas(32) float scores[kMaxQueryHeads * kPageTokens];
    std::fill_n(scores, queries.count * kPageTokens, 0.0F);
    const Rows weights{scores, kPageTokens};

    multiply({.x = queries.heads,
              .y = weights,
              .rows = queries.count,
              .matrix = keys,
              .outputs = panels,
              .inputs = {0, size}});
    for (int head = 0; head < queries.count; ++head) {
      // Unseen keys in the same panels may be anything, NaN included.
      std::fill(weights[head] + panels.begin, weights[head] + seen.begin, -kInfinity);
      std::fill(weights[head] + seen.end, weights[head] + panels.end, -kInfinity);
      const float decay = softmax[head].weigh(weights[head], panels, queries.scale);
      for (float& sum : sums[head]) sum *= decay;
    }
    multiply({.x = weights,
              .y = {&sums[0][0], kMaxHeadSize},
              .rows = queries.count,
              .matrix = values,
              .outputs = {0, values.padded_rows()},
              .inputs = seen});
  }

  for (int head = 0; head < queries.count; ++head) {
    for (int index = 0; index < size; ++index) {
      queries.heads[head][index] = sums[head][index] / softmax[head].total;
    }
  }
}

// Activations.

// SiLU and the tanh form of GELU are both x × sigmoid(x × (linear + cubic × x²)).
WARPFUSE_AVX2 void activate(Activation activation, std::span<float> values) {
  if (activation != Activation::kGeluErf) {
    const bool gelu = activation == Activation::kGeluTanh;
    const double slope = gelu ? 2 * std::sqrt(2 / std::numbers::pi) : 1;
    const __m256 linear = splat(static_cast<float>(slope));
    const __m256 cubic = splat(gelu ? static_cast<float>(slope * 0.044715) : 0);
    for (; values.size() >= kLanes; values = values.subspan(kLanes)) {
      const __m256 x = load(values.data());
      const __m256 argument = x * _mm256_fmadd_ps(cubic * x, x, linear);
      store(x / (splat(1) + exponential(-argument)), values.data());
    }
  }
  reference_kernels().activate(activation, values);
}

bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

}  // namespace

const Kernels* avx2_kernels() {
  static constexpr Kernels kKernels{"AVX2", multiply, attend, activate, cutoff_by_radix};
  const bool runs = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  return runs ? &kKernels : nullptr;
}

}  // namespace warpfuse::cpu

#else

const warpfuse::cpu::Kernels* warpfuse::cpu::avx2_kernels() { return nullptr; }

#endif
