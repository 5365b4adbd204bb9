#include "cuda/runtime/weights.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "cuda/decode/schedule.h"

namespace warpfuse::cuda {
namespace {

constexpr size_t kMatrixAlignment = 1024;

// Enough to write all of the next op's padded input.
int padded_outputs(const Linear& stage) {
  return round_up(stage.outputs(), stage.gated() ? 2 * kBlockColumns : kBlockColumns);
}

void scatter(const TensorView& vector, RowOrder order, std::span<float> to) {
  for (int i = 0; vector && i < vector.columns; ++i) to[order.output_of(i)] = vector.at(0, i);
}

// Without the vectors.
NormWeights arithmetic_of(const Norm& norm) {
  const auto size = static_cast<int>(norm.gain.columns);
  switch (norm.kind) {
    case NormKind::kNone:
    case NormKind::kGain:
      return {.epsilon = 1, .size = size, .inverse_size = 0};
    case NormKind::kRms:
    case NormKind::kLayer:
      return {.epsilon = norm.epsilon,
              .size = size,
              .inverse_size = 1 / static_cast<float>(size),
              .centred = subtracts_mean(norm.kind)};
  }
  __builtin_unreachable();
}

}  // namespace

PackedMatrix WeightPlacer::empty_matrix(int outputs, int inputs, WeightFormat format, int copies) {
  PackedMatrix matrix{nullptr, outputs / kBlockRows, ceil_div(inputs, kBlockColumns),
                      TileLayout::of(format, size_of(dtype_))};
  matrix.data =
      arena_.allocate<std::byte>(matrix.tile_bytes() * matrix.tiles * copies, kMatrixAlignment);
  return matrix;
}

EmbedOp WeightPlacer::embedding(const Embed& stage, int positions) {
  const Encoding& encoding = stage.encoding;
  const int width = stage.tokens.columns();
  EmbedOp op{
      .tokens = empty_matrix(round_up(stage.tokens.rows(), kBlockColumns), width, encoding.format),
      .scale = stage.scale,
      .last_token = stage.tokens.rows() - 1};
  const Uploader::Part table[] = {{stage.tokens, {}, op.tokens}};
  if (uploader_ != nullptr) uploader_->pack(table, encoding);

  const size_t pitch = op.pitch();
  if (encoding.format.quantized()) {
    op.column_factors = place<float>(pitch, [&](std::span<float> to) {
      for (int i = 0; i < width; ++i)
        to[i] = encoding.column_scales.empty() ? 1 : 1 / encoding.column_scales[i];
    });
  }
  if (stage.positions) {
    op.positions = place<float>(positions * pitch, [&](std::span<float> to) {
      for (int position = 0; position < positions; ++position)
        scatter(stage.positions.slice_rows(position, 1), {}, to.subspan(position * pitch));
    });
  }
  return op;
}

PackedMatrix WeightPlacer::matrix(const Linear& stage, const Encoding& encoding,
                                  std::span<const RowOrder> orders) {
  WeightFormat held = encoding.format;
  if (!holds(held)) fail<std::logic_error>("the GPU has no kernel for ", name_of(held.type));
  if (stage.experts) held.group_size = std::min(held.group_size, kLargestExpertGroup);
  const PackedMatrix first =
      empty_matrix(padded_outputs(stage), stage.inputs(), held, stage.matrices());
  if (uploader_ == nullptr) return first;

  std::vector<Uploader::Part> parts;
  for (int index = 0; index < stage.matrices(); ++index) {
    PackedMatrix matrix = first;
    matrix.data = first.tile(index * first.tiles);
    for (size_t part = 0; part < orders.size(); ++part)
      parts.push_back({stage.parts_of(index)[part].weight, orders[part], matrix});
  }
  uploader_->pack(parts, encoding);
  return first;
}

const float2* WeightPlacer::bias(const Linear& stage, std::span<const RowOrder> orders) {
  const auto has_bias = [](const Projection& part) { return static_cast<bool>(part.bias); };
  if (std::ranges::none_of(stage.parts, has_bias)) return nullptr;
  const size_t outputs = padded_outputs(stage);
  const auto fill = [&](std::span<float> to) {
    for (int index = 0; index < stage.matrices(); ++index) {
      for (size_t part = 0; part < orders.size(); ++part)
        scatter(stage.parts_of(index)[part].bias, orders[part], to.subspan(index * outputs));
    }
  };
  return reinterpret_cast<const float2*>(place<float>(stage.matrices() * outputs, fill));
}

ExpertsOp WeightPlacer::experts(const Linear& stage, std::span<const RowOrder> orders) {
  const PackedMatrix first = matrix(stage, stage.encoding, orders);
  const ChosenExperts& experts = stage.experts.value();
  ExpertsOp op{.matrix = first,
               .bias = bias(stage, orders),
               .norm = norm(stage.prologue),
               .tiles = Divisor::of(first.tiles),
               .chosen = Divisor::of(experts.chosen),
               .experts = experts.count,
               .gated = stage.gated(),
               .activation = stage.activation,
               .swiglu_limit = experts.swiglu_limit};
  choose_chains(op);
  return op;
}

RouteOp WeightPlacer::route(const Route& stage) {
  const RoutingRule& rule = stage.rule;
  const auto fill = [&](std::span<float> to) { scatter(rule.scales, {}, to); };
  return {.experts = rule.experts,
          .chosen = rule.chosen,
          .renormalizes = rule.renormalizes,
          .gates_shared = stage.gates_shared,
          .scales = rule.scales ? place<float>(rule.experts, fill) : nullptr};
}

const float* WeightPlacer::sinks(const Attention& stage) {
  if (!stage.sinks) return nullptr;
  const int pairs = stage.shape.head_size / 2;
  return place<float>(round_up(stage.shape.heads * pairs, kBlockColumns), [&](std::span<float> to) {
    for (int pair = 0; pair < stage.shape.heads * pairs; ++pair)
      to[pair] = stage.sinks.at(0, pair / pairs) * std::numbers::log2e_v<float>;
  });
}

NormWeights WeightPlacer::norm(const Norm& norm, std::span<const int32_t> order) {
  const auto place_vector = [&](const TensorView& vector) -> const float* {
    if (!vector) return nullptr;
    return place<float>(round_up<size_t>(vector.columns, kBlockColumns), [&](std::span<float> to) {
      for (int i = 0; i < vector.columns; ++i) to[i] = vector.at(0, order.empty() ? i : order[i]);
    });
  };
  NormWeights weights = arithmetic_of(norm);
  weights.gain = place_vector(norm.gain);
  weights.bias = place_vector(norm.bias);
  return weights;
}

HeadNorm WeightPlacer::head_norm(const Norm& norm, RowOrder order) {
  const NormWeights arithmetic = arithmetic_of(norm);
  const auto fill = [&](std::span<float> to) { scatter(norm.gain, order, to); };
  return {norm ? place<float>(norm.gain.columns, fill) : nullptr, arithmetic.epsilon,
          arithmetic.inverse_size};
}

// The padding stays where it is.
GatherOp WeightPlacer::gather(const Linear& stage, ValueType input) {
  const std::vector<int32_t>& order = stage.encoding.input_order;
  const int width = input == ValueType::kFloat32 ? 2 : 1;  // of an element, in halves
  const int halves = round_up(stage.inputs(), kBlockColumns) * width;
  const int* sources = place<int>(halves, [&](std::span<int> to) {
    for (int half = 0; half < halves; ++half)
      to[half] = half / width < stage.inputs() ? order[half / width] * width + half % width : half;
  });
  return {reinterpret_cast<const int2*>(sources), halves / 2};
}

RecurrenceOp WeightPlacer::recurrence(const DeltaRule& rule) {
  const DeltaShape& shape = rule.shape;
  const auto fill_taps = [&](std::span<float4> to) {
    for (int channel = 0; channel < shape.channels(); ++channel) {
      const auto tap = [&](int index) { return rule.convolution.at(channel, index); };
      to[channel] = {tap(0), tap(1), tap(2), tap(3)};
    }
  };
  const auto fill_decay = [&](std::span<DecayWeights> to) {
    for (int head = 0; head < shape.value_heads; ++head)
      to[head] = {std::exp(rule.a_log.at(0, head)), rule.dt_bias.at(0, head)};
  };
  return {.shape = shape,
          .group = Divisor::of(shape.group()),
          .query_scale = 1 / std::sqrt(static_cast<float>(shape.key_size)),
          .norm = head_norm(rule.norm),
          .convolution = place<float4>(shape.channels(), fill_taps),
          .decay = place<DecayWeights>(shape.value_heads, fill_decay)};
}

}  // namespace warpfuse::cuda
