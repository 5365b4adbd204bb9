// Qwen3.5 to 3.8: three layers in four have the gated delta rule in place of attention. The others
// gate attention's result, and rotate a quarter of each head. Gains are 1 + w.
#include "checkpoint/families/qwen3_5.h"

#include <utility>

namespace warpfuse {
namespace {

constexpr std::string_view kQwen35Defaults = R"({
  "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
  "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256,
  "max_position_embeddings": 32768, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
  "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
  "linear_value_head_dim": 128})";

int read_delta_head_size(const Json& size) {
  if (size.as<int>() < 1 || size.as<int>() > kMaxDeltaHeadSize || size.as<int>() % 8 != 0) {
    size.reject("which is not supported; use a model where it is a multiple of 8, and at most ",
                kMaxDeltaHeadSize);
  }
  return size.as<int>();
}

DeltaShape read_delta_shape(const ModelConfig& config) {
  const Json value_heads = config["linear_num_value_heads"];
  const DeltaShape shape{.key_heads = read_size(config["linear_num_key_heads"], kMaxHeads),
                         .value_heads = read_size(value_heads, kMaxHeads),
                         .key_size = read_delta_head_size(config["linear_key_head_dim"]),
                         .value_size = read_delta_head_size(config["linear_value_head_dim"])};
  if (shape.value_heads % shape.key_heads != 0) {
    value_heads.reject("but must be a multiple of the ", shape.key_heads,
                       " key heads; correct the file");
  }
  return shape;
}

void add_linear_attention(LayerSpec& layer, const Module& module, DeltaShape shape,
                          const LlamaReader& reader, DeltaInputReader read_inputs) {
  LinearAttention& linear =
      layer.linear_attention.emplace(read_inputs(module, shape, reader.width));
  linear.rule = {.shape = shape,
                 .convolution = module["conv1d"].depthwise(shape.channels(), kConvolutionTaps),
                 .a_log = module.vector("A_log", shape.value_heads),
                 .dt_bias = module.vector("dt_bias", shape.value_heads),
                 .norm = module["norm"].rms_norm(shape.value_size, reader.epsilon)};  // not 1 + w
  // An error in a gate of the state compounds over the whole sequence.
  linear.b.quantizable = linear.a.quantizable = false;
  layer.output = module["out_proj"].linear(shape.outputs(), reader.width);
}

LlamaReader make_qwen3_5_reader(const ModelConfig& config, const Module& root,
                                decltype(LlamaVariant::add_mixture) add_mixture) {
  const bool attention_bias = config["attention_bias"].value_or(false);
  return {config,
          root,
          {.defaults = kQwen35Defaults,
           .query_key_value_bias = attention_bias,
           .output_bias = attention_bias,
           .query_key_norm = true,
           .zero_centered_gains = true,
           .add_mixture = add_mixture}};
}

HeadShape with_gates(HeadShape heads) {
  heads.gated = true;
  return heads;
}

}  // namespace

LinearAttention read_separate_delta_inputs(const Module& module, DeltaShape shape, int width) {
  return {.channels = module["in_proj_qkv"].linear(width, shape.channels()),
          .z = module["in_proj_z"].linear(width, shape.outputs()),
          .b = module["in_proj_b"].linear(width, shape.value_heads),
          .a = module["in_proj_a"].linear(width, shape.value_heads)};
}

void check_qwen3_5(const ModelConfig& config) {
  refuse_per_layer_config(config);
  check_layer_types(config, "linear_attention");
  if (const Json taps = config["linear_conv_kernel_dim"];
      taps.value_or(kConvolutionTaps) != kConvolutionTaps) {
    taps.reject("which is not supported; use a model with ", kConvolutionTaps);
  }
  // These choose the activations of the convolution and of the gate z.
  for (const Json& name : {config["hidden_act"], config["output_gate_type"]}) {
    const auto text = name.value_or<std::string>("silu");
    if (text != "silu" && text != "swish") {
      name.reject("which is not supported; use a model with SiLU");
    }
  }
}

ModelSpec read_qwen3_5_variant(const ModelConfig& config, const Module& root,
                               decltype(LlamaVariant::add_mixture) add_mixture,
                               DeltaInputReader read_delta_inputs) {
  const LlamaReader reader = make_qwen3_5_reader(config, root, add_mixture);
  const HeadShape heads = with_gates(reader.heads);
  const DeltaShape delta = read_delta_shape(reader.config);
  const std::vector<bool> full =
      read_full_layers(config, reader.layers, read_size(reader.config["full_attention_interval"]));
  RopeReading rope = read_rope(reader.config, heads.head_size, {.partial = true, .sections = true});

  ModelSpec spec = reader.read_ends();
  set_rope(spec, std::move(rope));
  for (int index = 0; index < reader.layers; ++index) {
    LayerSpec& layer = spec.layers.emplace_back(reader.read_layer(index));
    if (full[index]) {
      reader.add_attention(layer, index, heads);
    } else {
      add_linear_attention(layer, reader.body["layers"][index]["linear_attn"], delta, reader,
                           read_delta_inputs);
    }
  }
  return spec;
}

ModelSpec read_qwen3_5(const ModelConfig& config, const Module& root) {
  return read_qwen3_5_variant(config, root, /*add_mixture=*/nullptr, read_separate_delta_inputs);
}

// One layer with attention. Where there are more, the first drafts every token.
DrafterSpec read_qwen3_5_variant_mtp(const ModelConfig& config, const Module& mtp,
                                     decltype(LlamaVariant::add_mixture) add_mixture) {
  const LlamaReader reader = make_qwen3_5_reader(config, mtp, add_mixture);
  const int width = reader.width;
  DrafterSpec drafter{
      .kind = MtpHead{.embedding_norm = reader.read_norm(mtp["pre_fc_norm_embedding"], width),
                      .hidden_norm = reader.read_norm(mtp["pre_fc_norm_hidden"], width),
                      .fc = mtp["fc"].linear(2 * width, width).weight},
      .model = {.layers = {reader.read_layer(0)},
                .final_norm = reader.read_norm(mtp["norm"], width)}};
  reader.add_attention(drafter.model.layers.front(), 0, with_gates(reader.heads));
  return drafter;
}

DrafterSpec read_qwen3_5_mtp(const ModelConfig& config, const Module& mtp) {
  return read_qwen3_5_variant_mtp(config, mtp, /*add_mixture=*/nullptr);
}

}  // namespace warpfuse
