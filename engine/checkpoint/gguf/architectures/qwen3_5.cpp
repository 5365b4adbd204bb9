// Qwen3.5 and Qwen3-Next. The converter adds 1 to the gains and stores -exp(A_log). It gives
// Qwen3-Next the projections of Qwen3.5, so one family reads both.
#include <cmath>
#include <numeric>
#include <utility>

#include "checkpoint/gguf/architectures/architecture.h"
#include "checkpoint/gguf/column_runs.h"
#include "checkpoint/row_order.h"
#include "model/spec.h"

namespace warpfuse::gguf {
namespace {

DeltaShape read_delta_shape(const Translation& model) {
  constexpr int kMostHeads = 4096;  // the order of their rows is listed before any tensor is seen
  const auto size = [&](std::string_view key, int highest) {
    const Value value = model[key];
    if (value.integer() < 1 || value.integer() > highest) {
      value.reject("but must be from 1 to ", highest, kConvertAgain);
    }
    return value.integer();
  };
  DeltaShape shape{.key_heads = size("ssm.group_count", kMostHeads),
                   .value_heads = size("ssm.time_step_rank", kMostHeads),
                   .key_size = size("ssm.state_size", kMaxDeltaHeadSize)};
  shape.value_size =
      size("ssm.inner_size", shape.value_heads * kMaxDeltaHeadSize) / shape.value_heads;
  if (shape.value_heads % shape.key_heads != 0) {
    model["ssm.time_step_rank"].reject("but must be a multiple of the key heads", kConvertAgain);
  }
  return shape;
}

// Where the file has each element of the value heads, which are `size` long and follow `first`
// others. There, consecutive value heads read consecutive key heads.
std::vector<int32_t> value_order(DeltaShape shape, int size, int first = 0) {
  std::vector<int32_t> order(first + shape.value_heads * size);
  const auto values = order.begin() + first;
  std::iota(order.begin(), values, 0);
  for (int head = 0; head < shape.value_heads; ++head) {
    const int stored = head % shape.group() * shape.key_heads + head / shape.group();
    std::iota(values + head * size, values + (head + 1) * size, first + stored * size);
  }
  return order;
}

void group_value_heads(Translation& model, const std::string& layer, DeltaShape shape) {
  for (const char* name : {"attn_qkv.weight", "ssm_conv1d.weight"}) {
    model.gather_outputs(layer + name, value_order(shape, shape.value_size, shape.first_value()));
  }
  model.gather_outputs(layer + "attn_gate.weight", value_order(shape, shape.value_size));
  for (const char* name : {"ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias"}) {
    model.gather_outputs(layer + name, value_order(shape, 1));
  }
  const std::string name = layer + "ssm_out.weight";
  const Tensor& output = model.tensors.at(name);
  if (output.matrix.columns() != shape.outputs()) {
    model.tensors.reject(name, concat(shape.outputs(), " inputs"));
  }
  model.tensors.put(name, {output.shape, gather_column_runs(output.matrix, value_order(shape, 1))});
}

void split_inputs(Translation& model, const std::string& layer, DeltaShape shape,
                  const char* channels_and_z, const char* b_and_a) {
  model.split(layer + channels_and_z,
              {{layer + "attn_qkv", shape.channels()}, {layer + "attn_gate", shape.outputs()}});
  model.split(layer + b_and_a,
              {{layer + "ssm_beta", shape.value_heads}, {layer + "ssm_alpha", shape.value_heads}});
}

DeltaShape translate_hybrid(Translation& model) {
  const DeltaShape shape = read_delta_shape(model);
  model.config.update({{"model_type", model.has_experts() ? "qwen3_5_moe_text" : "qwen3_5_text"},
                       {"rope_parameters", read_rope_parameters(model, model.head_size())},
                       {"linear_num_key_heads", shape.key_heads},
                       {"linear_num_value_heads", shape.value_heads},
                       {"linear_key_head_dim", shape.key_size},
                       {"linear_value_head_dim", shape.value_size}});
  model.copy("ssm.conv_kernel", "linear_conv_kernel_dim");
  model.copy("full_attention_interval", "full_attention_interval");
  if (const Value recurrent = model["attention.recurrent_layers"]) {
    model.set_layer_types(recurrent, "linear_attention");
  }
  if (model.has_experts()) {
    model.config["shared_expert_intermediate_size"] =
        model.tensors.at("blk.0.ffn_down_shexp.weight").shape.back();
  }
  model.tensors.names().add({{"post_attention_layernorm", "post_attention_norm"},
                             {"linear_attn.in_proj_qkv", "attn_qkv"},
                             {"linear_attn.in_proj_z", "attn_gate"},
                             {"linear_attn.in_proj_b", "ssm_beta"},
                             {"linear_attn.in_proj_a", "ssm_alpha"},
                             {"linear_attn.conv1d", "ssm_conv1d"},
                             {"linear_attn.A_log", "ssm_a"},
                             {"linear_attn.dt_bias", "ssm_dt.bias"},
                             {"linear_attn.norm", "ssm_norm"},
                             {"linear_attn.out_proj", "ssm_out"},
                             {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
                             {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
                             {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
                             {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"}});
  model.rename_in_layers("ssm_dt", "ssm_dt.bias");  // from ollama's name
  model.split_attention(/*gates=*/1);
  model.restore_zero_centered_gains(
      {"attn_norm", "attn_q_norm", "attn_k_norm", "post_attention_norm"});
  for (const std::string& name : model.in_layers("ssm_a")) {
    model.change_values(name, [](float decay) { return std::log(-decay); });
  }
  return shape;
}

}  // namespace

void translate_qwen3_5(Translation& model) {
  const DeltaShape shape = translate_hybrid(model);
  const bool is_reordered = shape.group() > 1 && model["ssm.v_head_reordered"].flag_or(true);
  for (const std::string& layer : model.in_layers("", "ssm_a")) {
    split_inputs(model, layer, shape, "attn_qkv_gate", "ssm_beta_alpha");
    if (is_reordered) group_value_heads(model, layer, shape);
  }
}

void translate_qwen3_next(Translation& model) {
  const DeltaShape shape = translate_hybrid(model);
  model.family = "qwen3_next";
  const int values = shape.group() * shape.value_size;
  for (const std::string& layer : model.in_layers("", "ssm_a")) {
    if (model.tensors.has(layer + "ssm_in.weight")) {  // in files from before it was split
      model.gather_outputs(
          layer + "ssm_in.weight",
          order_by_part(shape.key_heads, {shape.key_size, shape.key_size, values, values}));
    }
    model.gather_outputs(layer + "ssm_ba.weight",
                         order_by_part(shape.key_heads, {shape.group(), shape.group()}));
    split_inputs(model, layer, shape, "ssm_in", "ssm_ba");
  }
}

}  // namespace warpfuse::gguf
