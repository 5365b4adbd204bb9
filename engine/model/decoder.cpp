// The decoder, written once for every family: from a ModelSpec to its stages.
#include <cmath>
#include <numeric>
#include <utility>

#include "model/plan.h"

namespace warpfuse {
namespace {

using enum ValueType;

// A norm of the embedding depends on the token alone, so it is folded into the table.
Matrix token_table(const ModelSpec& spec) {
  const Matrix& stored = spec.token_embedding;
  if (!spec.embedding_norm_epsilon) return stored;
  auto read = [stored, epsilon = *spec.embedding_norm_epsilon](int first_row, int count,
                                                               float* to) {
    const int width = stored.columns();
    stored.slice_rows(first_row, count).read_floats(to);
    for (int row = 0; row < count; ++row, to += width) {
      const double squares = std::transform_reduce(to, to + width, to, 0.0);
      const auto scale = static_cast<float>(1 / std::sqrt(squares / width + epsilon));
      for (float& value : std::span(to, width)) value *= scale;
    }
  };
  return Matrix(ComputedRows{stored.rows(), stored.columns(), stored.dtype(), std::move(read)});
}

// Each add_ function appends stages. Those that return a value give the one that they last write.
class PlanBuilder {
 public:
  PlanBuilder(const ModelSpec& spec, int first_cache)
      : spec_(spec), plan_{spec.dimensions, spec.ropes}, caches_(first_cache) {}

  Plan build() && {
    const Matrix table = token_table(spec_);
    embedded_ = residual_ = add_embed(
        {.tokens = table, .positions = spec_.position_embedding, .scale = spec_.embedding_scale});
    for (const LayerSpec& layer : spec_.layers) add_layer(layer);
    const ValueId logits = add_linear({.name = "head",
                                       .input = residual_,
                                       .prologue = spec_.final_norm,
                                       .parts = {spec_.head},
                                       .tied = spec_.head.weight.same_view(table)},
                                      kFloat32);
    plan_.stages.emplace_back(Sample{logits, spec_.logit_cap});
    plan_.outputs = {logits};
    return std::move(plan_);
  }

 private:
  void add_layer(const LayerSpec& layer) {
    // An Embed comes ahead of attention, after the last of which a GPU keeps no rows' tokens
    const std::optional<ValueId> input =
        layer.input ? std::optional(add_layer_input(*layer.input)) : std::nullopt;
    cache_of_layer_.push_back(layer.cache_of ? cache_of_layer_[*layer.cache_of] : caches_);

    const ValueId mixed = layer.linear_attention ? add_recurrence(layer)
                                                 : add_attention(layer, cache_of_layer_.back());
    add_to_residual("out", mixed, layer.output, {layer.attention_post_norm});
    const PostNorm mlp_post_norm{layer.mlp_post_norm, input ? 1 : layer.residual_scale};
    if (layer.mixture) {
      add_mixture(layer, *layer.mixture, mlp_post_norm);
    } else {
      add_to_residual("down", add_hidden_units(layer), layer.down, mlp_post_norm);
    }
    if (!input) return;
    const ValueId gated = add_linear({.name = "input_gate",
                                      .input = residual_,
                                      .prologue = no_norm(),
                                      .parts = {layer.input->gate},
                                      .epilogue = Epilogue::kActivateTimes,
                                      .activation = layer.activation,
                                      .aux = input},
                                     kOperand);
    add_to_residual("input_out", gated, layer.input->output,
                    {layer.input->output_norm, layer.residual_scale});
  }

  ValueId add_embed(Embed stage) {
    stage.output = plan_.add_value(stage.tokens.columns(), kFloat32);
    return std::get<Embed>(plan_.stages.emplace_back(std::move(stage))).output;
  }

  ValueId add_linear(Linear stage, ValueType type) {
    const int ranks = stage.experts ? stage.experts->chosen : 1;
    stage.output =
        plan_.add_value(stage.gated() ? ranks * stage.outputs() / 2 : stage.outputs(), type);
    return std::get<Linear>(plan_.stages.emplace_back(std::move(stage))).output;
  }

  void add_to_residual(const char* name, ValueId input, const Projection& part,
                       const PostNorm& post_norm) {
    residual_ = add_linear({.name = name,
                            .input = input,
                            .parts = {part},
                            .epilogue = Epilogue::kAddResidual,
                            .aux = residual_,
                            .post_norm = post_norm},
                           kFloat32);
  }

  ValueId add_attention(const LayerSpec& layer, int cache) {
    const HeadShape shape = layer.heads;
    caches_ += layer.cache_of ? 0 : 1;
    const ValueId heads =
        add_linear({.name = "qkv",
                    .input = residual_,
                    .prologue = layer.attention_norm,
                    .parts = layer.cache_of ? std::vector{layer.query}
                                            : std::vector{layer.query, layer.key, layer.value},
                    .epilogue = Epilogue::kAppendToCache,
                    .cache_write = {.cache = cache,
                                    .shape = shape,
                                    .query_norm = layer.query_norm,
                                    .key_norm = layer.key_norm,
                                    .rope = layer.rope,
                                    .value_norm = layer.value_norm}},
                   kOperand);
    const ValueId attended = plan_.add_value(shape.heads * shape.head_size, kOperand);
    plan_.stages.emplace_back(Attention{.queries = heads,
                                        .cache = cache,
                                        .shape = shape,
                                        .scale = layer.attention_scale,
                                        .window = layer.window,
                                        .output = attended,
                                        .sinks = layer.sinks});
    return attended;
  }

  ValueId add_recurrence(const LayerSpec& layer) {
    const auto& [rule, channels, z, b, a] = *layer.linear_attention;
    const ValueId inputs = add_linear({.name = "qkvz",
                                       .input = residual_,
                                       .prologue = layer.attention_norm,
                                       .parts = {channels, z, b, a},
                                       .epilogue = Epilogue::kStoreOperand},
                                      kOperand);
    const int first_b = rule.shape.channels() + rule.shape.outputs();
    const ValueId output = plan_.add_value(rule.shape.outputs(), kOperand);
    plan_.stages.emplace_back(Recurrence{.rule = rule,
                                         .channels = {inputs, 0},
                                         .z = {inputs, rule.shape.channels()},
                                         .b = {inputs, first_b},
                                         .a = {inputs, first_b + rule.shape.value_heads},
                                         .first_block = plan_.state_blocks(),
                                         .output = output});
    return output;
  }

  ValueId add_hidden_units(const LayerSpec& layer) {
    const bool gated = static_cast<bool>(layer.gate.weight);
    return add_linear({.name = "up",
                       .input = residual_,
                       .prologue = layer.mlp_norm,
                       .parts = gated ? std::vector{layer.gate, layer.up} : std::vector{layer.up},
                       .epilogue = gated ? Epilogue::kActivateGated : Epilogue::kActivate,
                       .activation = layer.activation},
                      kOperand);
  }

  ValueId add_route(const Mixture& mixture) {
    const bool gates_shared = static_cast<bool>(mixture.shared_gate.weight);
    Linear router{.name = "router",
                  .input = residual_,
                  .prologue = mixture.router_norm,
                  .parts = {mixture.router}};
    if (gates_shared) router.parts.push_back(mixture.shared_gate);
    const ValueId logits = add_linear(std::move(router), kFloat32);
    const ValueId routing = plan_.add_value(2 * mixture.rule.chosen + 1, kFloat32);
    plan_.stages.emplace_back(Route{mixture.rule, logits, gates_shared, routing});
    return routing;
  }

  // Each half of the shared expert fills a wait: for the chosen weights, and for their hidden
  // units.
  void add_mixture(const LayerSpec& layer, const Mixture& mixture, const PostNorm& post_norm) {
    const ChosenExperts chosen{.count = mixture.rule.experts,
                               .chosen = mixture.rule.chosen,
                               .routing = add_route(mixture),
                               .swiglu_limit = mixture.swiglu_limit};
    Linear up{.name = "experts_up",
              .input = residual_,
              .prologue = mixture.norm,
              .epilogue = Epilogue::kActivateGated,
              .activation = layer.activation,
              .experts = chosen};
    Linear down{.name = "experts_down",
                .epilogue = Epilogue::kAddResidual,
                .aux = residual_,
                .post_norm = post_norm,
                .experts = chosen};
    for (const Expert& expert : mixture.experts) {
      up.parts.insert(up.parts.end(), {expert.gate, expert.up});
      down.parts.push_back(expert.down);
    }

    const auto shared = layer.up.weight ? std::optional(add_hidden_units(layer)) : std::nullopt;
    down.input = add_linear(std::move(up), kOperand);
    if (shared) {
      down.experts->shared =
          add_linear({.name = "down", .input = *shared, .parts = {layer.down}}, kFloat32);
      down.experts->routed_norm = mixture.routed_norm;
      down.experts->shared_norm = mixture.shared_norm;
    }
    residual_ = add_linear(std::move(down), kFloat32);
  }

  ValueId add_layer_input(const LayerInput& input) {
    const ValueId embedded = add_embed({.tokens = input.embedding, .scale = input.embedding_scale});
    return add_linear({.name = "input",
                       .input = embedded_,
                       .prologue = no_norm(),
                       .parts = {input.projection},
                       .epilogue = Epilogue::kAddResidual,
                       .aux = embedded,
                       .post_norm = {input.norm}},
                      kFloat32);
  }

  Norm no_norm() { return plan_.add_identity(spec_.dimensions.hidden_size); }

  const ModelSpec& spec_;
  Plan plan_;
  ValueId embedded_ = 0;
  ValueId residual_ = 0;
  int caches_;
  std::vector<int> cache_of_layer_;
};

}  // namespace

Plan make_plan(const ModelSpec& spec, size_t first_cache) {
  return PlanBuilder(spec, static_cast<int>(first_cache)).build();
}

}  // namespace warpfuse
