#include "model/plan.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "core/error.h"

namespace warpfuse {
namespace {

using enum ValueType;

// Each of these appends stages, and gives the value that the last one writes.

ValueId add_linear(Plan& plan, Linear stage, ValueType type) {
  stage.output = plan.add_value(stage.outputs() / (stage.gated() ? 2 : 1), type);
  return std::get<Linear>(plan.stages.emplace_back(std::move(stage))).output;
}

ValueId add_attention(Plan& plan, const LayerSpec& layer, int cache, ValueId residual) {
  const HeadShape shape = layer.heads;
  const ValueId heads =
      add_linear(plan,
                 {.name = "qkv",
                  .input = residual,
                  .prologue = layer.attention_norm,
                  .parts = {layer.query, layer.key, layer.value},
                  .epilogue = Epilogue::kAppendToCache,
                  .cache_write = {cache, shape, 0, layer.query_norm, layer.key_norm, layer.rope}},
                 kOperand);
  const ValueId attended = plan.add_value(shape.heads * shape.head_size, kOperand);
  plan.stages.emplace_back(
      Attention{heads, cache, shape, layer.attention_scale, layer.window, attended});
  return add_linear(plan,
                    {.name = "out",
                     .input = attended,
                     .parts = {layer.output},
                     .epilogue = Epilogue::kAddResidual,
                     .aux = residual},
                    kFloat32);
}

ValueId add_mlp(Plan& plan, const LayerSpec& layer, ValueId residual) {
  const bool gated = static_cast<bool>(layer.gate.weight);
  const ValueId hidden =
      add_linear(plan,
                 {.name = "up",
                  .input = residual,
                  .prologue = layer.mlp_norm,
                  .parts = gated ? std::vector{layer.gate, layer.up} : std::vector{layer.up},
                  .epilogue = gated ? Epilogue::kActivateGated : Epilogue::kActivate,
                  .activation = layer.activation},
                 kOperand);
  return add_linear(plan,
                    {.name = "down",
                     .input = hidden,
                     .parts = {layer.down},
                     .epilogue = Epilogue::kAddResidual,
                     .aux = residual},
                    kFloat32);
}

bool changes_state(const Stage& stage) {
  return std::visit(
      Overloaded{[](const Embed&) { return false; },
                 [](const Linear& linear) { return linear.epilogue == Epilogue::kAppendToCache; },
                 [](const Attention&) { return false; }, [](const Sample&) { return false; }},
      stage);
}

// The first keeps the whole Linear's output, since that is where Attention finds the queries.
void share_out_heads(Plan& plan, std::span<Linear> pieces) {
  int first_head = 0;
  for (Linear& piece : pieces) {
    piece.cache_write.first_head = first_head;
    if (first_head > 0) piece.output = plan.add_value(0, kOperand);
    plan.values[piece.output].width = piece.outputs();
    first_head += piece.outputs() / piece.cache_write.shape.head_size;
  }
}

// The up projection waits in FP32, so the product rounds as it does in one Linear.
void separate_gate(Plan& plan, Linear& gate, Linear& up) {
  up.epilogue = Epilogue::kStore;
  up.output = plan.add_value(up.outputs(), kFloat32);
  gate.epilogue = Epilogue::kActivateTimes;
  gate.aux = up.output;
}

}  // namespace

int Linear::inputs() const { return parts.front().weight.columns(); }

int Linear::outputs() const {
  int rows = 0;
  for (const Projection& part : parts) rows += part.weight.rows();
  return rows;
}

Access access_of(const Stage& stage) {
  return std::visit(Overloaded{[](const Embed& embed) { return Access{{}, embed.output}; },
                               [](const Linear& linear) {
                                 Access access{{linear.input}, linear.output};
                                 if (linear.aux) access.inputs.push_back(*linear.aux);
                                 if (linear.epilogue == Epilogue::kAddResidual)
                                   access.in_place = linear.aux;
                                 return access;
                               },
                               [](const Attention& attention) {
                                 return Access{{attention.queries}, attention.output};
                               },
                               [](const Sample& sample) { return Access{{sample.logits}}; }},
                    stage);
}

ValueId Plan::add_value(int width, ValueType type) {
  values.push_back({width, type});
  return static_cast<ValueId>(values.size()) - 1;
}

Dataflow Plan::dataflow() const {
  Dataflow dataflow{.values = values, .outputs = outputs};
  for (const Stage& stage : stages) dataflow.steps.push_back(access_of(stage));
  return dataflow;
}

std::vector<HeadShape> Plan::caches() const {
  std::vector<HeadShape> shapes;
  for_each_linear(stages, [&](const Linear& stage) {
    if (stage.epilogue != Epilogue::kAppendToCache) return;
    const size_t cache = stage.cache_write.cache;
    shapes.resize(std::max(shapes.size(), cache + 1));
    shapes[cache] = stage.cache_write.shape;
  });
  return shapes;
}

size_t Plan::drop_rows_from() const {
  return std::find_if(stages.rbegin(), stages.rend(), changes_state).base() - stages.begin();
}

size_t Plan::head_stage() const {
  const ValueId logits = std::get<Sample>(stages.back()).logits;
  size_t index = stages.size() - 1;
  while (access_of(stages[index]).output != logits) --index;
  return index;
}

Plan make_plan(const ModelSpec& spec) {
  Plan plan{spec.dimensions, spec.ropes};
  ValueId residual = plan.add_value(spec.dimensions.hidden_size, kFloat32);
  plan.stages.emplace_back(Embed{spec.token_embedding, spec.position_embedding, {}, residual});
  int cache = 0;
  for (const LayerSpec& layer : spec.layers) {
    residual = add_attention(plan, layer, cache++, residual);
    residual = add_mlp(plan, layer, residual);
  }
  const ValueId logits =
      add_linear(plan,
                 {.name = "head",
                  .input = residual,
                  .prologue = spec.final_norm,
                  .parts = {spec.head},
                  .tied = spec.head.weight.floats().data == spec.token_embedding.data},
                 kFloat32);
  plan.stages.emplace_back(Sample{logits});
  plan.outputs = {logits};
  return plan;
}

std::vector<Stage> split_linear(Plan& plan, const Linear& whole, std::span<const int> counts) {
  std::vector<Linear> pieces;
  auto next = whole.parts.begin();
  for (const int count : counts) {
    pieces.emplace_back(whole).parts.assign(next, next + count);
    next += count;
  }
  switch (whole.epilogue) {
    case Epilogue::kAppendToCache:
      share_out_heads(plan, pieces);
      return {pieces.begin(), pieces.end()};
    case Epilogue::kActivateGated:
      separate_gate(plan, pieces[0], pieces[1]);
      return {pieces[1], pieces[0]};
    case Epilogue::kStore:
    case Epilogue::kAddResidual:
    case Epilogue::kActivate:
    case Epilogue::kActivateTimes:
      break;
  }
  fail<std::logic_error>("the Linear \"", whole.name, "\" has only one part");
}

}  // namespace warpfuse
