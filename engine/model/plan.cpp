#include "model/plan.h"

namespace warpfuse {

int Linear::inputs() const { return parts.front().weight.columns(); }

int Linear::outputs() const {
  int rows = 0;
  for (const Projection& part : parts) rows += part.weight.rows();
  return rows;
}

Plan make_plan(const ModelSpec& spec) {
  std::vector<Stage> stages;
  stages.emplace_back(Embed{spec.token_embedding, spec.position_embedding});
  for (int index = 0; index < spec.dimensions.layers; ++index) {
    const LayerSpec& layer = spec.layers[index];
    stages.emplace_back(Linear{
        .input = Input::kResidual,
        .prologue = layer.attention_norm,
        .parts = {layer.query, layer.key, layer.value},
        .epilogue = AppendToCache{index, layer.query_norm, layer.key_norm, layer.rope},
    });
    stages.emplace_back(Attention{index, layer.attention_scale, layer.window});
    stages.emplace_back(Linear{
        .input = Input::kAttention,
        .parts = {layer.output},
        .epilogue = AddToResidual{},
    });
    stages.emplace_back(Linear{
        .input = Input::kResidual,
        .prologue = layer.mlp_norm,
        .parts = layer.gate.weight ? std::vector{layer.gate, layer.up} : std::vector{layer.up},
        .epilogue = Activate{layer.activation},
    });
    stages.emplace_back(Linear{
        .input = Input::kHidden,
        .parts = {layer.down},
        .epilogue = AddToResidual{},
    });
  }
  stages.emplace_back(Linear{
      .input = Input::kResidual,
      .prologue = spec.final_norm,
      .parts = {spec.head},
      .epilogue = WriteLogits{},
  });
  stages.emplace_back(Sample{});
  return {spec.dimensions, spec.ropes, std::move(stages)};
}

}  // namespace warpfuse
