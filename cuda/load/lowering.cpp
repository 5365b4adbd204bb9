#include "cuda/load/lowering.h"

#include <algorithm>
#include <numbers>
#include <optional>

#include "model/rope_table.h"

namespace warpfuse::cuda {
namespace {

constexpr size_t kMatrixAlignment = 1024;

// Enough to write all of the next op's padded input.
int padded_outputs(const Linear& stage) {
  return round_up(stage.outputs(), stage.gated() ? 2 * kBlockColumns : kBlockColumns);
}

class Lowering {
 public:
  Lowering(const Plan& plan, const BackendConfig& config, const LoweringTarget& target)
      : plan_(plan), config_(config), target_(target) {}

  std::vector<PrefillOp> run() && {
    for (const Rope& rope : plan_.ropes) ropes_.push_back(place_rope(rope));
    const CacheLayout cache = cache_layout(plan_.dimensions, config_);
    const size_t layer_bytes =
        cache.elements(config_.pages) * cache.element_bytes(size_of(config_.precision));
    for (int layer = 0; layer < plan_.dimensions.layers; ++layer)
      caches_.push_back(target_.cache.allocate<std::byte>(layer_bytes, kMatrixAlignment));
    for (const Stage& stage : plan_.stages) std::visit([&](const auto& s) { add(s); }, stage);
    return std::move(ops_);
  }

 private:
  void add(const Embed& stage) {
    embedding_ = place_matrix(round_up(plan_.dimensions.vocab_size, kBlockColumns),
                              plan_.dimensions.hidden_size, stage.encoding.format);
    if (target_.uploader != nullptr) {
      target_.uploader->pack(stage.tokens, stage.encoding, {}, embedding_);
    }
    append(OpKind::kEmbed, 0).embed = {embedding_, place_column_factors(stage.encoding),
                                       place_positions(stage.positions)};
  }

  void add(const Linear& stage) {
    if (std::holds_alternative<AppendToCache>(stage.epilogue)) next_cta_ = 0;
    if (!stage.encoding.input_order.empty())
      append(OpKind::kGather, 0).gather = place_gather(stage);
    const std::vector<RowOrder> orders = row_orders(stage);
    LinearOp op{
        .matrix = place_weights(stage, stage.encoding, orders),
        .bias = place_bias(stage, orders),
        .norm = place_prologue(stage),
        .source = stage.input,
    };
    std::optional<NormHeadsOp> norm_heads;
    std::visit(Overloaded{
                   [&](const AppendToCache& append) {
                     op.sink = {caches_[append.layer],
                                append.rope ? ropes_[*append.rope] : nullptr};
                     op.finish = Finish::kAppendHeads;
                     if (append.query_norm.kind == NormKind::kNone) return;
                     op.finish = Finish::kStore;
                     norm_heads = {place_head_norm(append.query_norm, orders.front()),
                                   place_head_norm(append.key_norm, orders.front()), op.sink};
                   },
                   [&](const Activate& activate) {
                     op.finish = stage.gated() ? Finish::kActivateGated : Finish::kActivate;
                     op.activation = activate.activation;
                   },
                   [&](const AddToResidual&) { op.finish = Finish::kAddToResidual; },
                   [&](const WriteLogits&) { op.finish = Finish::kStore; },
               },
               stage.epilogue);
    append(OpKind::kLinear, op.matrix.tiles).linear = op;
    ops_.back().quantized = place_quantized(stage, op.matrix, orders);
    if (norm_heads) append(OpKind::kNormHeads, 0).norm_heads = *norm_heads;
  }

  void add(const Attention& stage) {
    constexpr int kUsualSplits = 3;  // a guess, which only steers where the next op starts
    append(OpKind::kAttention, kUsualSplits * plan_.dimensions.kv_heads).attention = {
        caches_[stage.layer], stage.scale * std::numbers::log2e_v<float>, stage.window};
  }

  void add(const Sample& /*stage*/) {}

  // Each op starts with the CTA after the last one's final piece, which evens out the streams.
  // Each layer starts afresh, so that a CTA repeats its duties and has their code in its cache.
  Op& append(OpKind kind, int pieces) {
    Op& op = ops_.emplace_back(PrefillOp{{.kind = kind, .first_cta = next_cta_}});
    next_cta_ = (next_cta_ + pieces) % target_.ctas;
    return op;
  }

  std::vector<RowOrder> row_orders(const Linear& stage) const {
    if (std::holds_alternative<AppendToCache>(stage.epilogue)) {
      const Dimensions& d = plan_.dimensions;
      return {{.rotary_head_size = d.head_size},
              {.first = d.heads * d.head_size, .rotary_head_size = d.head_size},
              {.first = (d.heads + d.kv_heads) * d.head_size}};
    }
    if (stage.gated()) return {{.first = 0, .stride = 2}, {.first = 1, .stride = 2}};
    return {{}};
  }

  PackedMatrix place_matrix(int outputs, int inputs, WeightFormat format) {
    PackedMatrix matrix{nullptr, outputs / kBlockRows, ceil_div(inputs, kBlockColumns),
                        TileLayout::of(format, size_of(config_.precision))};
    matrix.data =
        target_.weights.allocate<std::byte>(matrix.tiles * matrix.tile_bytes(), kMatrixAlignment);
    return matrix;
  }

  PackedMatrix place_weights(const Linear& stage, const Encoding& encoding,
                             const std::vector<RowOrder>& orders) {
    if (&stage == &plan_.head() && plan_.tied()) return embedding_;
    const PackedMatrix matrix =
        place_matrix(padded_outputs(stage), stage.inputs(), encoding.format);
    for (size_t part = 0; part < orders.size() && target_.uploader != nullptr; ++part) {
      target_.uploader->pack(stage.parts[part].weight, encoding, orders[part], matrix);
    }
    return matrix;
  }

  QuantizedProduct place_quantized(const Linear& stage, const PackedMatrix& first_copy,
                                   const std::vector<RowOrder>& orders) {
    if (stage.prompt_inputs.codes == Codes::kNone) return {};
    if (stage.inputs() > kMaxQuantizedInputs) {
      fail<ModelError>("a matrix has ", stage.inputs(), " inputs, and the GPU quantises up to ",
                       kMaxQuantizedInputs, ". Use prefill \"exact\"");
    }
    if (!stage.prompt_copy)
      return {stage.prompt_inputs, first_copy, stage.encoding.format.per_channel};
    return {stage.prompt_inputs, place_weights(stage, *stage.prompt_copy, orders), true};
  }

  // `fill` gets zeros.
  template <class Value, class Fill>
  const Value* place(size_t count, Fill fill) {
    auto* placed = target_.weights.allocate<Value>(count);
    if (target_.uploader != nullptr) {
      std::vector<Value> values(count);
      fill(std::span(values));
      target_.uploader->copy(placed, std::as_bytes(std::span(values)));
    }
    return placed;
  }

  // The padding stays where it is.
  GatherOp place_gather(const Linear& stage) {
    const std::vector<int32_t>& order = stage.encoding.input_order;
    const int width = stage.input == Input::kResidual ? 2 : 1;  // of an element, in halves
    const int halves = round_up(stage.inputs(), kBlockColumns) * width;
    const int* sources = place<int>(halves, [&](std::span<int> to) {
      for (int half = 0; half < halves; ++half) {
        to[half] =
            half / width < stage.inputs() ? order[half / width] * width + half % width : half;
      }
    });
    return {reinterpret_cast<const int2*>(sources), halves / 2, stage.input};
  }

  static void scatter(const TensorView& vector, RowOrder order, std::span<float> to) {
    for (int i = 0; vector && i < vector.columns; ++i) to[order.output_of(i)] = vector.at(0, i);
  }

  const float2* place_bias(const Linear& stage, const std::vector<RowOrder>& orders) {
    const auto has_bias = [](const Projection& part) { return static_cast<bool>(part.bias); };
    if (std::ranges::none_of(stage.parts, has_bias)) return nullptr;
    return reinterpret_cast<const float2*>(
        place<float>(padded_outputs(stage), [&](std::span<float> bias) {
          for (size_t part = 0; part < orders.size(); ++part) {
            scatter(stage.parts[part].bias, orders[part], bias);
          }
        }));
  }

  // `fill(vector, to)` orders the gain and the bias.
  template <class Fill>
  NormWeights place_norm(const Norm& norm, Fill fill) {
    const auto place_vector = [&](const TensorView& vector) -> const float* {
      if (!vector) return nullptr;
      return place<float>(round_up<size_t>(vector.columns, kBlockColumns),
                          [&](std::span<float> to) { fill(vector, to); });
    };
    return {place_vector(norm.gain), place_vector(norm.bias), norm.epsilon,
            norm.kind == NormKind::kLayer};
  }

  // A GatherOp runs ahead of the norm, so the norm takes its order.
  NormWeights place_prologue(const Linear& stage) {
    const std::vector<int32_t>& order = stage.encoding.input_order;
    return place_norm(stage.prologue, [&](const TensorView& vector, std::span<float> to) {
      for (int i = 0; i < vector.columns; ++i) to[i] = vector.at(0, order.empty() ? i : order[i]);
    });
  }

  NormWeights place_head_norm(const Norm& norm, RowOrder order) {
    return place_norm(
        norm, [&](const TensorView& vector, std::span<float> to) { scatter(vector, order, to); });
  }

  const float* place_column_factors(const Encoding& encoding) {
    if (!encoding.format.quantized()) return nullptr;
    return place<float>(embedding_.padded_inputs(), [&](std::span<float> to) {
      for (int i = 0; i < plan_.dimensions.hidden_size; ++i) {
        to[i] = encoding.column_scales.empty() ? 1 : 1 / encoding.column_scales[i];
      }
    });
  }

  const float* place_positions(const TensorView& table) {
    if (!table) return nullptr;
    const size_t pitch = embedding_.padded_inputs();
    return place<float>(config_.max_context * pitch, [&](std::span<float> to) {
      for (int position = 0; position < config_.max_context; ++position) {
        scatter(table.slice_rows(position, 1), {}, to.subspan(position * pitch));
      }
    });
  }

  const float2* place_rope(const Rope& rope) {
    const size_t count = static_cast<size_t>(config_.max_context) * plan_.dimensions.head_size;
    return reinterpret_cast<const float2*>(
        place<float>(count, [&](std::span<float> table) { fill_rope_table(rope, table); }));
  }

  const Plan& plan_;
  const BackendConfig& config_;
  const LoweringTarget& target_;
  std::vector<PrefillOp> ops_;
  std::vector<const float2*> ropes_;
  std::vector<void*> caches_;
  PackedMatrix embedding_{};
  int next_cta_ = 0;
};

}  // namespace

CacheLayout cache_layout(const Dimensions& dimensions, const BackendConfig& config) {
  return {dimensions.kv_heads, ceil_div(dimensions.head_size, kBlockColumns), config.fp8_cache};
}

std::vector<PrefillOp> lower(const Plan& plan, const BackendConfig& config,
                             const LoweringTarget& target) {
  if (plan.dimensions.hidden_size > kMaxHiddenSize) {
    fail<ModelError>("hidden_size is ", plan.dimensions.hidden_size,
                     ", and the GPU kernels go up to ", kMaxHiddenSize, ". Use the device \"cpu\"");
  }
  return Lowering(plan, config, target).run();
}

}  // namespace warpfuse::cuda
