#include "cuda/runtime/lowering.h"

#include <algorithm>
#include <numbers>

#include "cuda/decode/schedule.h"
#include "model/rope_table.h"

namespace warpfuse::cuda {
namespace {

constexpr size_t kMatrixAlignment = 1024;

// Enough to write all of the next op's padded input.
int padded_outputs(const Linear& stage) {
  return round_up(stage.outputs(), stage.gated() ? 2 * kBlockColumns : kBlockColumns);
}

// For each part. A gate lies beside its up, and an element of a query or key beside RoPE's partner.
std::vector<RowOrder> row_orders(const Linear& stage) {
  if (stage.gated()) return {{.first = 0, .stride = 2}, {.first = 1, .stride = 2}};
  if (stage.epilogue != Epilogue::kAppendToCache) return {{}};
  const CacheWrite& write = stage.cache_write;
  const int size = write.shape.head_size;
  std::vector<RowOrder> orders;
  int first = 0;
  for (const Projection& part : stage.parts) {
    const bool rotates = write.first_head + first / size < write.shape.first_value();
    orders.push_back({.first = first, .rotary_head_size = rotates ? size : 0});
    first += part.weight.rows();
  }
  return orders;
}

class Lowering {
 public:
  Lowering(const Plan& plan, const BackendConfig& config, const LoweringTarget& target)
      : plan_(plan),
        config_(config),
        target_(target),
        result_{.dataflow = {.values = plan.values, .outputs = plan.outputs}} {}

  LoweredPlan run() && {
    for (const Rope& rope : plan_.ropes) ropes_.push_back(place_rope(rope));
    result_.table_pitch = ceil_div(config_.max_context, kPageTokens);
    result_.page_tables =
        target_.scratch.allocate<int32_t>(target_.page.groups.count() * table_entries());
    result_.dequantized_cache = in_first_page(target_.page.cache_bytes);
    const size_t drop_rows_from = plan_.drop_rows_from();
    for (size_t index = 0; index < plan_.stages.size(); ++index) {
      if (index == drop_rows_from) result_.drop_rows_from = result_.ops.size();
      std::visit([&](const auto& stage) { add(stage); }, plan_.stages[index]);
    }
    return std::move(result_);
  }

 private:
  void add(const Embed& stage) {
    embedding_ = place_matrix(round_up(plan_.dimensions.vocab_size, kBlockColumns),
                              plan_.dimensions.hidden_size, stage.encoding.format);
    if (target_.uploader != nullptr) {
      target_.uploader->pack(stage.tokens, stage.encoding, {}, embedding_);
    }
    append(OpKind::kEmbed, "embed", 0, access_of(stage)).embed = {
        embedding_, place_column_factors(stage.encoding), place_positions(stage.positions)};
  }

  // A GatherOp may come before the product, and a NormHeadsOp after it.
  void add(const Linear& stage) {
    if (stage.prologue && stage.inputs() > kMaxHiddenSize) {
      fail<ModelError>("hidden_size is ", stage.inputs(), ", and the GPU kernels go up to ",
                       kMaxHiddenSize, ". Use the device \"cpu\"");
    }
    const bool appends = stage.epilogue == Epilogue::kAppendToCache;
    const CacheWrite& write = stage.cache_write;
    if (appends && write.first_head == 0) next_cta_ = 0;

    Access access = access_of(stage);
    if (!stage.encoding.input_order.empty()) {
      const ValueId gathered = add_value(plan_.values[stage.input]);
      append(OpKind::kGather, "gather", 0, {{stage.input}, gathered}).gather = place_gather(stage);
      access.inputs.front() = gathered;
    }

    const std::vector<RowOrder> orders = row_orders(stage);
    LinearOp op{
        .matrix = place_weights(stage, stage.encoding, orders),
        .bias = place_bias(stage, orders),
        .norm = place_prologue(stage),
        .target = appends ? cache_target(stage) : CacheTarget{},
        .epilogue = stage.epilogue,
        .activation = stage.activation,
    };
    const bool norms_heads = appends && write.query_norm;
    if (norms_heads) {
      op.epilogue = Epilogue::kStore;
      access.output = add_value({stage.outputs(), ValueType::kFloat32});
    }
    PrefillOp& product = append(OpKind::kLinear, stage.name, op.matrix.tiles, access);
    product.linear = op;
    product.quantized = place_quantized(stage, op.matrix, orders);

    if (!norms_heads) return;
    const RowOrder order{.rotary_head_size = write.shape.head_size};
    append(OpKind::kNormHeads, "head_norms", 0, {{*access.output}, stage.output}).norm_heads = {
        place_head_norm(write.query_norm, order), place_head_norm(write.key_norm, order), op.target,
        pitch_of(stage.output)};
  }

  void add(const Attention& stage) {
    constexpr int kUsualSplits = 3;  // a guess, which only steers where the next op starts
    const HeadShape shape = stage.shape;
    const PageLayout::Layer& layer = target_.page.layers[stage.cache];
    const int group_items = ceil_div(shape.group(), kItemHeads);
    append(OpKind::kAttention, "attention", kUsualSplits * shape.kv_heads, access_of(stage))
        .attention = {
        .cache = in_first_page(layer.offset),
        .tables = tables_of(stage.cache),
        .layout = layer.layout,
        .window = stage.window,
        .group_items = Divisor::of(group_items),
        .split_items = Divisor::of(group_items * shape.kv_heads),
        .group_heads = shape.group(),
        .heads = shape.heads,
        .head_size = shape.head_size,
        .scale_log2 = stage.scale * stage.cache_scales.key * std::numbers::log2e_v<float>,
        .value_scale = stage.cache_scales.value,
        .query_pitch = pitch_of(stage.queries),
        .output_pitch = pitch_of(stage.output),
    };
  }

  void add(const Sample& /*stage*/) {}

  // Each op starts with the CTA after the last one's final work item, which evens out the streams.
  // Each layer starts afresh, so that a CTA repeats its duties and has their code in its cache.
  PrefillOp& append(OpKind kind, const char* name, int work_items, Access access) {
    result_.dataflow.steps.push_back(std::move(access));
    PrefillOp& op =
        result_.ops.emplace_back(PrefillOp{{.kind = kind, .first_cta = next_cta_}, {}, name});
    next_cta_ = (next_cta_ + work_items) % target_.ctas;
    return op;
  }

  ValueId add_value(Value value) {
    result_.dataflow.values.push_back(value);
    return static_cast<ValueId>(result_.dataflow.values.size()) - 1;
  }

  int pitch_of(ValueId value) const { return round_up(plan_.values[value].width, kBlockColumns); }

  void* in_first_page(size_t offset) const {
    return target_.pool == nullptr ? nullptr : target_.pool + offset;
  }

  size_t table_entries() const { return static_cast<size_t>(config_.slots) * result_.table_pitch; }

  PageTables tables_of(int cache) const {
    const size_t start = target_.page.groups.group_of[cache] * table_entries();
    return {target_.uploader == nullptr ? nullptr : result_.page_tables + start,
            result_.table_pitch};
  }

  CacheTarget cache_target(const Linear& stage) const {
    const CacheWrite& write = stage.cache_write;
    const PageLayout::Layer& layer = target_.page.layers[write.cache];
    return {.cache = in_first_page(layer.offset),
            .tables = tables_of(write.cache),
            .rope = write.rope ? ropes_[*write.rope] : nullptr,
            .layout = layer.layout,
            .head_size = write.shape.head_size,
            .first_key = write.shape.first_key() - write.first_head,
            .heads = stage.outputs() / write.shape.head_size,
            .key_factor = 1 / write.scales.key,
            .value_factor = 1 / write.scales.value};
  }

  PackedMatrix place_matrix(int outputs, int inputs, WeightFormat format) {
    PackedMatrix matrix{nullptr, outputs / kBlockRows, ceil_div(inputs, kBlockColumns),
                        TileLayout::of(format, size_of(config_.dtype))};
    matrix.data =
        target_.weights.allocate<std::byte>(matrix.tiles * matrix.tile_bytes(), kMatrixAlignment);
    return matrix;
  }

  PackedMatrix place_weights(const Linear& stage, const Encoding& encoding,
                             const std::vector<RowOrder>& orders) {
    if (stage.tied) return embedding_;
    const PackedMatrix matrix =
        place_matrix(padded_outputs(stage), stage.inputs(), encoding.format);
    for (size_t part = 0; part < orders.size() && target_.uploader != nullptr; ++part) {
      target_.uploader->pack(stage.parts[part].weight, encoding, orders[part], matrix);
    }
    return matrix;
  }

  QuantizedProduct place_quantized(const Linear& stage, const PackedMatrix& first_copy,
                                   const std::vector<RowOrder>& orders) {
    if (stage.prefill_quantizer.type == QuantType::kNone) return {};
    if (stage.inputs() > kMaxQuantizedInputs) {
      fail<ModelError>("a matrix has ", stage.inputs(), " inputs, and the GPU quantises up to ",
                       kMaxQuantizedInputs, ". Use prefill \"exact\"");
    }
    if (!stage.prefill_copy)
      return {stage.prefill_quantizer, first_copy, stage.encoding.format.per_channel};
    return {stage.prefill_quantizer, place_weights(stage, *stage.prefill_copy, orders), true};
  }

  // `fill` gets zeros.
  template <class Value, class Fill>
  const Value* place(Arena& arena, size_t count, Fill fill) {
    auto* placed = arena.allocate<Value>(count);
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
    const int width =
        plan_.values[stage.input].type == ValueType::kFloat32 ? 2 : 1;  // of an element, in halves
    const int halves = round_up(stage.inputs(), kBlockColumns) * width;
    const int* sources = place<int>(target_.weights, halves, [&](std::span<int> to) {
      for (int half = 0; half < halves; ++half) {
        to[half] =
            half / width < stage.inputs() ? order[half / width] * width + half % width : half;
      }
    });
    return {reinterpret_cast<const int2*>(sources), halves / 2};
  }

  static void scatter(const TensorView& vector, RowOrder order, std::span<float> to) {
    for (int i = 0; vector && i < vector.columns; ++i) to[order.output_of(i)] = vector.at(0, i);
  }

  const float2* place_bias(const Linear& stage, const std::vector<RowOrder>& orders) {
    const auto has_bias = [](const Projection& part) { return static_cast<bool>(part.bias); };
    if (std::ranges::none_of(stage.parts, has_bias)) return nullptr;
    return reinterpret_cast<const float2*>(
        place<float>(target_.weights, padded_outputs(stage), [&](std::span<float> bias) {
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
      return place<float>(target_.weights, round_up<size_t>(vector.columns, kBlockColumns),
                          [&](std::span<float> to) { fill(vector, to); });
    };
    return {place_vector(norm.gain),
            place_vector(norm.bias),
            norm.epsilon,
            static_cast<int>(norm.gain.columns),
            1 / static_cast<float>(std::max<int64_t>(norm.gain.columns, 1)),
            subtracts_mean(norm.kind)};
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
    return place<float>(target_.weights, embedding_.padded_inputs(), [&](std::span<float> to) {
      for (int i = 0; i < plan_.dimensions.hidden_size; ++i) {
        to[i] = encoding.column_scales.empty() ? 1 : 1 / encoding.column_scales[i];
      }
    });
  }

  const float* place_positions(const TensorView& table) {
    if (!table) return nullptr;
    const size_t pitch = embedding_.padded_inputs();
    return place<float>(target_.weights, config_.max_context * pitch, [&](std::span<float> to) {
      for (int position = 0; position < config_.max_context; ++position) {
        scatter(table.slice_rows(position, 1), {}, to.subspan(position * pitch));
      }
    });
  }

  const float2* place_rope(const Rope& rope) {
    const size_t count = 2 * rope.inverse_frequencies.size() * config_.max_context;
    return reinterpret_cast<const float2*>(place<float>(
        target_.scratch, count, [&](std::span<float> table) { fill_rope_table(rope, table); }));
  }

  const Plan& plan_;
  const BackendConfig& config_;
  const LoweringTarget& target_;
  LoweredPlan result_;
  std::vector<const float2*> ropes_;

  PackedMatrix embedding_{};
  int next_cta_ = 0;
};

}  // namespace

LoweredPlan lower(const Plan& plan, const BackendConfig& config, const LoweringTarget& target) {
  return Lowering(plan, config, target).run();
}

}  // namespace warpfuse::cuda
