// gpt-oss: biases everywhere, attention sinks, a window on every other layer, and experts with a
// clamped SwiGLU, whose stacks are transposed and interleave the gate with up.
#include <algorithm>
#include <utility>

#include "checkpoint/families/mixture.h"

namespace warpfuse {
namespace {

constexpr std::string_view kGptOssDefaults = R"({
  "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
  "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": true,
  "sliding_window": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
  "rope_theta": 150000, "num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_limit": 7})";

constexpr std::string_view kGptOssRope = R"({"rope_parameters": {
  "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}})";

// Rows `first`, `first` + 2 and so on.
Matrix every_other_row(const Matrix& both, int first) {
  const int rows = both.rows() / 2;
  if (both.format().quantized()) {
    std::vector<int32_t> order(rows);
    for (int row = 0; row < rows; ++row) order[row] = 2 * row + first;
    return both.gather_rows(std::move(order));
  }
  // A single row of a transposed matrix would take one element from each cache line.
  const auto read = [both, first](int first_row, int count, float* to) {
    const size_t columns = both.columns();
    std::vector<float> pairs(2 * columns * count);
    both.slice_rows(2 * first_row, 2 * count).read_floats(pairs.data());
    for (int row = 0; row < count; ++row) {
      to = std::copy_n(&pairs[(2 * row + first) * columns], columns, to);
    }
  };
  return Matrix(ComputedRows{rows, both.columns(), both.dtype(), read});
}

TensorView every_other_element(const TensorView& both, int first) {
  return {both.dtype,         both.address(0, first), 1, both.columns / 2, /*row_stride=*/1,
          /*column_stride=*/2};
}

std::vector<Expert> read_interleaved_experts(const Module& experts, ExpertShape shape) {
  const auto [count, width, units] = shape;
  const auto gates_and_ups =
      experts.matrices({"gate_up_proj", count, 2 * units, width, /*transposed=*/true});
  const auto downs = experts.matrices({"down_proj", count, width, units, /*transposed=*/true});
  const TensorView gate_up_biases = experts.matrix("gate_up_proj_bias", count, 2 * units);
  const TensorView down_biases = experts.matrix("down_proj_bias", count, width);
  std::vector<Expert> each;
  each.reserve(count);
  for (int index = 0; index < count; ++index) {
    const auto half = [&](int first) {
      return Projection{every_other_row(gates_and_ups[index], first),
                        every_other_element(gate_up_biases.slice_rows(index, 1), first)};
    };
    each.push_back({half(0), half(1), {downs[index], down_biases.slice_rows(index, 1)}});
  }
  return each;
}

void add_gpt_oss_mixture(LayerSpec& layer, const LlamaReader& reader, int index) {
  const Module mlp = reader.body["layers"][index]["mlp"];
  Mixture& mixture =
      layer.mixture.emplace(read_router(reader, mlp["router"], layer.mlp_norm, /*has_bias=*/true));
  mixture.swiglu_limit = static_cast<float>(read_positive(reader.config["swiglu_limit"]));
  const ExpertShape shape{mixture.rule.experts, reader.width, reader.mlp_size};
  const Module list = mlp.first_of({"experts.experts", "experts"});  // llm-compressor's is deeper
  mixture.experts = list[0].exists() ? read_separate_experts(list, shape, /*has_bias=*/true)
                                     : read_interleaved_experts(mlp["experts"], shape);
}

}  // namespace

void check_gpt_oss(const ModelConfig& config) {
  check_llama_mixture(config);
  if (const Json slope = config["swiglu_alpha"];
      slope && static_cast<float>(read_positive(slope)) != kClampedSwigluSlope) {
    slope.reject("which is not supported; use a model with ", kClampedSwigluSlope);
  }
}

ModelSpec read_gpt_oss(const ModelConfig& file, const Module& root) {
  const ModelConfig config = file.with_defaults(kGptOssDefaults)
                                 .with_defaults(file.states("rope_scaling") ? "{}" : kGptOssRope);
  const bool attention_bias = config["attention_bias"].as<bool>();
  const LlamaReader reader(config, root,
                           {.query_key_value_bias = attention_bias,
                            .output_bias = attention_bias,
                            .add_mixture = add_gpt_oss_mixture});
  const std::vector<bool> full = read_full_layers(config, reader.layers, /*interval=*/2);
  RopeReading rope = read_rope(config, reader.heads.head_size, {});

  ModelSpec spec = reader.read_ends();
  set_rope(spec, std::move(rope));
  for (int index = 0; index < reader.layers; ++index) {
    LayerSpec& layer = spec.layers.emplace_back(reader.read_layer(index));
    reader.add_attention(layer, index, reader.heads);
    layer.window = full[index] ? 0 : read_length(config["sliding_window"]);
    layer.sinks = reader.body["layers"][index].vector("self_attn.sinks", reader.heads.heads);
  }
  spec.overflows_fp16 = true;
  return spec;
}

}  // namespace warpfuse
