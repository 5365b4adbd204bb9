// Every operand comes from a norm through at most one matrix, or is an average of such values. A
// normed row of n elements is no longer than √n, so Cauchy-Schwarz bounds each of them.
#include "model/fp16_range.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "model/row_norms.h"

namespace warpfuse {
namespace {

// FP16 ends at 65,504. The rest is room for RoPE, and for column scales below 1.
constexpr float kOperandLimit = 16384;

using Bounds = std::vector<float>;

bool within_limit(const Bounds& bounds) {
  return std::ranges::all_of(bounds, [](float bound) { return bound <= kOperandLimit; });
}

// A norm's output is `gain` times a vector of at most this length, plus its bias.
float normed_length(const Norm& norm) { return std::sqrt(static_cast<float>(norm.gain.columns)); }

// The gains and the biases, as weights of a vector of at most that length.
Bounds norm_weights(const Norm& norm) {
  Bounds weights = read_vector(norm.gain);
  for (int i = 0; i < std::ssize(weights); ++i) {
    weights[i] = std::abs(weights[i]) + (norm.bias ? std::abs(norm.bias.at(0, i)) : 0);
  }
  return weights;
}

bool output_fits(const Norm& norm) {
  if (!norm) return true;
  return std::ranges::max(norm_weights(norm)) * normed_length(norm) <= kOperandLimit;
}

Bounds bounds_of(const Norm& norm, const Projection& part, ThreadPool& pool) {
  Bounds bounds = weighted_row_norms(part.weight, norm_weights(norm), pool);
  const float length = normed_length(norm) * (norm.bias ? 2.0F : 1.0F);
  for (int i = 0; i < std::ssize(bounds); ++i) {
    bounds[i] = bounds[i] * length + (part.bias ? std::abs(part.bias.at(0, i)) : 0);
  }
  return bounds;
}

}  // namespace

bool operands_fit_fp16(const ModelSpec& spec, ThreadPool& pool) {
  const auto layer_fits = [&](const LayerSpec& layer) {
    const auto heads_fit = [&](const Projection& part, const Norm& head_norm) {
      return head_norm ? output_fits(head_norm)
                       : within_limit(bounds_of(layer.attention_norm, part, pool));
    };
    // No activation is larger than its input.
    Bounds hidden = bounds_of(layer.mlp_norm, layer.up, pool);
    if (layer.gate.weight) {
      std::ranges::transform(hidden, bounds_of(layer.mlp_norm, layer.gate, pool), hidden.begin(),
                             std::multiplies());
    }
    return output_fits(layer.attention_norm) && heads_fit(layer.query, layer.query_norm) &&
           heads_fit(layer.key, layer.key_norm) && heads_fit(layer.value, {}) &&
           output_fits(layer.mlp_norm) && within_limit(hidden);
  };
  return output_fits(spec.final_norm) && std::ranges::all_of(spec.layers, layer_fits);
}

DType safe_16_bit_dtype(const ModelSpec& spec, int threads) {
  if (spec.stored_dtype != DType::kF32) return spec.stored_dtype;
  ThreadPool pool(threads);
  return operands_fit_fp16(spec, pool) ? DType::kF16 : DType::kBF16;
}

}  // namespace warpfuse
