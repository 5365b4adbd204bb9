#include "model/cache_scales.h"

#include <algorithm>
#include <cmath>

#include "model/activation_bounds.h"
#include "quant/format.h"

namespace warpfuse {
namespace {

// Weights that are not finite are reported by the logits that they give.
float scale_for(float bound) {
  if (!std::isfinite(bound) || bound <= kLargestE4m3) return 1;
  return std::exp2(std::ceil(std::log2(bound / kLargestE4m3)));
}

// RoPE keeps the length of each pair of elements, and so that of a normed head, up to its
// magnitude.
float key_bound(const ModelSpec& spec, const LayerSpec& layer, ThreadPool& pool) {
  const Rope rope = layer.rope ? spec.ropes[*layer.rope] : Rope{};
  if (layer.key_norm) return std::max(rope.magnitude, 1.0F) * output_bound(layer.key_norm);
  const std::vector<float> bounds = output_bounds(layer.attention_norm, layer.key, pool);
  const int size = layer.heads.head_size;
  const int half = rope.span_in(size) / 2;
  float longest = std::ranges::max(bounds);
  for (int index = 0; index < std::ssize(bounds); ++index) {
    if (index % size >= rope.pairs()) continue;
    longest = std::max(longest, rope.magnitude * std::hypot(bounds[index], bounds[index + half]));
  }
  return longest;
}

float value_bound(const LayerSpec& layer, ThreadPool& pool) {
  if (layer.value_norm) return output_bound(layer.value_norm);
  return std::ranges::max(output_bounds(layer.attention_norm, layer.value, pool));
}

CacheScales scales_of(const ModelSpec& spec, const LayerSpec& layer, ThreadPool& pool) {
  return {
      .key = layer.key_scale ? *layer.key_scale : scale_for(key_bound(spec, layer, pool)),
      .value = layer.value_scale ? *layer.value_scale : scale_for(value_bound(layer, pool)),
  };
}

}  // namespace

void scale_fp8_cache(const ModelSpec& spec, Plan& model, ThreadPool& pool,
                     const ModelSpec* drafter) {
  std::vector<CacheScales> scales;  // by cache
  for (const ModelSpec* each : {&spec, drafter}) {
    if (each == nullptr) continue;
    for (const LayerSpec& layer : each->layers) {
      if (!layer.linear_attention && !layer.cache_of)
        scales.push_back(scales_of(*each, layer, pool));
    }
  }
  for_each_plan(model, [&](Plan& plan) {
    for_each_linear(plan.stages, [&](Linear& stage) {
      if (stage.epilogue != Epilogue::kAppendToCache) return;
      stage.cache_write.scales = scales[stage.cache_write.cache];
    });
    for (Stage& stage : plan.stages) {
      if (auto* attention = std::get_if<Attention>(&stage)) {
        attention->cache_scales = scales[attention->cache];
      }
    }
  });
}

}  // namespace warpfuse
