// Every operand comes from a norm through at most one matrix, or is an average of such values.
#include "model/fp16_range.h"

#include <algorithm>
#include <functional>

#include "model/activation_bounds.h"

namespace warpfuse {
namespace {

// FP16 ends at 65,504. The rest is room for RoPE, and for column scales below 1.
constexpr float kOperandLimit = 16384;

using Bounds = std::vector<float>;

bool within_limit(const Bounds& bounds) {
  return std::ranges::all_of(bounds, [](float bound) { return bound <= kOperandLimit; });
}

bool output_fits(const Norm& norm) { return !norm || output_bound(norm) <= kOperandLimit; }

}  // namespace

bool operands_fit_fp16(const ModelSpec& spec, ThreadPool& pool) {
  const auto layer_fits = [&](const LayerSpec& layer) {
    const auto heads_fit = [&](const Projection& part, const Norm& head_norm) {
      return head_norm ? output_fits(head_norm)
                       : within_limit(output_bounds(layer.attention_norm, part, pool));
    };
    // No activation is larger than its input.
    Bounds hidden = output_bounds(layer.mlp_norm, layer.up, pool);
    if (layer.gate.weight) {
      std::ranges::transform(hidden, output_bounds(layer.mlp_norm, layer.gate, pool),
                             hidden.begin(), std::multiplies());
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
