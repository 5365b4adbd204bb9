// An operand comes from a norm through at most one matrix, or is an average or a product of those.
#include "model/fp16_range.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "model/activation_bounds.h"
#include "model/rope_table.h"

namespace warpfuse {
namespace {

// FP16 ends at 65,504. The rest is room for RoPE, and for column scales below 1.
constexpr float kOperandLimit = 16384;

using Bounds = std::vector<float>;

bool within_limit(const Bounds& bounds) {
  return std::ranges::all_of(bounds, [](float bound) { return bound <= kOperandLimit; });
}

bool output_fits(const Norm& norm) { return !norm || output_bound(norm) <= kOperandLimit; }

// Of a query's elements after their norm and factor, and of its gate's, which has neither.
Bounds query_bounds(const ModelSpec& spec, const LayerSpec& layer, ThreadPool& pool) {
  const float factor =
      layer.rope ? query_factor(spec.ropes[*layer.rope], spec.dimensions.max_positions) : 1;
  const float normed = layer.query_norm ? output_bound(layer.query_norm) : 0;
  if (layer.query_norm && !layer.heads.gated) return {normed * factor};
  Bounds bounds = output_bounds(layer.attention_norm, layer.query, pool);
  for (int head = 0; head < layer.heads.heads; ++head) {
    const size_t size = layer.heads.head_size;
    for (float& bound : std::span(bounds).subspan(layer.heads.query(head) * size, size))
      bound = (layer.query_norm ? normed : bound) * factor;
  }
  return bounds;
}

bool attention_fits(const ModelSpec& spec, const LayerSpec& layer, ThreadPool& pool) {
  const auto heads_fit = [&](const Projection& part, const Norm& head_norm) {
    return head_norm ? output_fits(head_norm)
                     : within_limit(output_bounds(layer.attention_norm, part, pool));
  };
  return within_limit(query_bounds(spec, layer, pool)) &&
         (layer.cache_of ||
          (heads_fit(layer.key, layer.key_norm) && heads_fit(layer.value, layer.value_norm)));
}

// The channels must fit before and after their convolution, and z before and after the norm's
// output multiplies it.
bool recurrence_fits(const Norm& norm, const LinearAttention& parts, ThreadPool& pool) {
  Bounds channels = output_bounds(norm, parts.channels, pool);
  for (int channel = 0; channel < std::ssize(channels); ++channel) {
    float gain = 0;
    for (int tap = 0; tap < kConvolutionTaps; ++tap)
      gain += std::abs(parts.rule.convolution.at(channel, tap));
    channels[channel] *= std::max(gain, 1.0F);
  }
  Bounds outputs = output_bounds(norm, parts.z, pool);
  const float gain = std::max(output_bound(parts.rule.norm), 1.0F);
  for (float& bound : outputs) bound *= gain;
  return within_limit(channels) && within_limit(outputs) &&
         within_limit(output_bounds(norm, parts.b, pool)) &&
         within_limit(output_bounds(norm, parts.a, pool));
}

// No activation is larger than its input.
bool hidden_units_fit(const Norm& norm, const Projection& gate, const Projection& up,
                      ThreadPool& pool) {
  Bounds hidden = output_bounds(norm, up, pool);
  if (gate.weight) {
    std::ranges::transform(hidden, output_bounds(norm, gate, pool), hidden.begin(),
                           std::multiplies());
  }
  return within_limit(hidden);
}

bool mixture_fits(const Mixture& mixture, ThreadPool& pool) {
  if (!output_fits(mixture.router_norm) || !output_fits(mixture.norm)) return false;
  if (const float clamp = mixture.swiglu_limit; clamp > 0)
    return (clamp + 1) * clamp <= kOperandLimit;
  return std::ranges::all_of(mixture.experts, [&](const Expert& expert) {
    return hidden_units_fit(mixture.norm, expert.gate, expert.up, pool);
  });
}

bool mlp_fits(const LayerSpec& layer, ThreadPool& pool) {
  if (layer.mixture && !mixture_fits(*layer.mixture, pool)) return false;
  return !layer.up.weight || (output_fits(layer.mlp_norm) &&
                              hidden_units_fit(layer.mlp_norm, layer.gate, layer.up, pool));
}

}  // namespace

bool operands_fit_fp16(const ModelSpec& spec, ThreadPool& pool, const std::function<void()>& shed) {
  const auto layer_fits = [&](const LayerSpec& layer) {
    if (shed) shed();
    if (layer.input) return false;  // its gate's operand is the residual, with no norm to bound it
    return output_fits(layer.attention_norm) && mlp_fits(layer, pool) &&
           (layer.linear_attention
                ? recurrence_fits(layer.attention_norm, *layer.linear_attention, pool)
                : attention_fits(spec, layer, pool));
  };
  return output_fits(spec.final_norm) && std::ranges::all_of(spec.layers, layer_fits);
}

DType safe_16_bit_dtype(const ModelSpec& spec, int threads, const std::function<void()>& shed) {
  if (spec.stored_dtype != DType::kF32) return spec.stored_dtype;
  ThreadPool pool(threads);
  return operands_fit_fp16(spec, pool, shed) ? DType::kF16 : DType::kBF16;
}

}  // namespace warpfuse
