#include "cuda/runtime/lowering.h"

#include <algorithm>
#include <numbers>
#include <utility>

#include "cuda/decode/schedule.h"
#include "cuda/runtime/weights.h"
#include "model/rope_table.h"

namespace warpfuse::cuda {
namespace {

// Each row keeps room for all splits of a window up to this size.
constexpr int kLargestOwnWindow = 4096;

void check_norm_width(int width) {
  if (width <= kMaxHiddenSize) return;
  fail<ModelError>("hidden_size is ", width, ", and the GPU kernels go up to ", kMaxHiddenSize,
                   ". Use the device \"cpu\"");
}

class Lowering {
 public:
  Lowering(const Plan& plan, const BackendConfig& config, const LoweringTarget& target)
      : plan_(plan),
        config_(config),
        target_(target),
        weights_(target.weights, target.uploader, config.dtype),
        result_{.dataflow = {.values = plan.values, .outputs = plan.dataflow().outputs},
                .imported = plan.imported,
                .exported = plan.exported},
        newest_(target.page.layers.size()) {}

  LoweredPlan run() && {
    for (const Rope& rope : plan_.ropes) ropes_.push_back(place_rope(rope));
    place_tables();
    result_.dequantized_cache = in_first_page(target_.page.cache_bytes);
    const size_t drop_rows_from = plan_.drop_rows_from();
    for (size_t index = 0; index < plan_.stages.size(); ++index) {
      if (index == drop_rows_from) result_.drop_rows_from = result_.ops.size();
      std::visit([&](const auto& stage) { add(stage); }, plan_.stages[index]);
    }
    return std::move(result_);
  }

 private:
  // Where the ops that fill a cache also leave the rows' keys and values.
  struct NewestTokens {
    Columns keys, values;
  };

  void add(const Embed& stage) {
    EmbedOp op = stage.borrowed ? target_.model->ops.front().embed
                                : weights_.embedding(stage, config_.max_context);
    if (stage.borrowed) op.positions = nullptr, op.scale = stage.scale;
    append(OpKind::kEmbed, "embed", 0, access_of(stage)).embed = op;
  }

  // A GatherOp may come before the product. What needs a whole head or row is an op after it.
  void add(const Linear& stage) {
    if (stage.experts) return add_experts(stage, *stage.experts);
    const bool appends = stage.epilogue == Epilogue::kAppendToCache;
    const CacheWrite& write = stage.cache_write;
    if (appends && write.first_head == 0) next_cta_ = 0;
    if (appends) note_newest_tokens(stage);

    Access access = access_of(stage);
    if (!stage.encoding.input_order.empty()) {
      const Value input = plan_.values[stage.input];
      access.inputs.front() = add_value(input);
      append(OpKind::kGather, "gather", 0, {{stage.input}, access.inputs.front()}).gather =
          weights_.gather(stage, input.type);
    }
    const bool norms_heads = appends && (write.query_norm || write.shape.gated);
    if (!norms_heads && !stage.post_norm.norm) return add_product(stage, stage.epilogue, access);

    const ValueId sums = add_value({stage.outputs(), ValueType::kFloat32});
    add_product(stage, Epilogue::kStore, {{access.inputs.front()}, sums});
    access.inputs.front() = sums;
    norms_heads ? add_head_norms(stage, access) : add_post_norm(stage.post_norm, access);
  }

  void add_product(const Linear& stage, Epilogue epilogue, const Access& access) {
    if (stage.prologue) check_norm_width(stage.inputs());
    const std::vector<RowOrder> orders = row_orders(stage);
    LinearOp op{
        .matrix = matrix_of(stage, orders),
        .bias = weights_.bias(stage, orders),
        // A GatherOp runs ahead of the norm, so the norm takes its order
        .norm = weights_.norm(stage.prologue, stage.encoding.input_order),
        .target = epilogue == Epilogue::kAppendToCache ? cache_target(stage) : CacheTarget{},
        .epilogue = epilogue,
        .activation = stage.activation,
    };

    // The head also runs by itself, and so keeps its norm
    op.is_normed = !result_.ops.empty() && result_.ops.back().kind == OpKind::kAddNorm &&
                   result_.dataflow.steps.back().output == access.inputs.front() &&
                   std::ranges::count(plan_.outputs, stage.output) == 0;
    if (op.is_normed) result_.ops.back().add_norm.next_norm = op.norm;

    PassOp& product = append(OpKind::kLinear, stage.name, op.matrix.tiles, access);
    product.linear = op;
    product.quantized = place_quantized(stage, op.matrix, orders);
  }

  PackedMatrix matrix_of(const Linear& stage, std::span<const RowOrder> orders) {
    if (stage.borrowed) return target_.model->ops.back().linear.matrix;
    if (stage.tied) return result_.ops.front().embed.tokens;
    return weights_.matrix(stage, stage.encoding, orders);
  }

  void add_head_norms(const Linear& stage, const Access& access) {
    const CacheWrite& write = stage.cache_write;
    const RowOrder order = rotary_order(write);
    append(OpKind::kNormHeads, "head_norms", 0, access).norm_heads = {
        .norms = {weights_.head_norm(write.query_norm, order),
                  weights_.head_norm(write.key_norm, order), weights_.head_norm(write.value_norm)},
        .target = cache_target(stage),
        .first_gate = write.shape.heads - write.first_head,
        .pitch = pitch_of(stage.output)};
  }

  // Its inputs are the branch, and any residual.
  void add_post_norm(const PostNorm& post_norm, const Access& access) {
    const ValueId branch = access.inputs.front();
    check_norm_width(result_.dataflow.values[branch].width);
    append(OpKind::kAddNorm, "post_norm", 0, access).add_norm = {
        .post_norm = weights_.norm(post_norm.norm),
        .scale = post_norm.scale,
        .pitch = pitch_of(branch)};
  }

  void add(const Route& stage) {
    result_.dataflow.values[stage.output].width = kRowChoices * sizeof(Choice) / sizeof(float);
    RouteOp op = weights_.route(stage);
    op.pitch = pitch_of(stage.logits);
    route_ = result_.ops.size();
    append(OpKind::kRoute, "route", 0, access_of(stage)).route = op;
  }

  // The op that adds up the ranks also adds what needs no norm. Each norm is an op after it.
  void add_experts(const Linear& stage, const ChosenExperts& experts) {
    if (stage.prologue) check_norm_width(stage.inputs());
    ExpertsOp op = weights_.experts(stage, row_orders(stage));
    if (op.gated) {
      result_.dataflow.values[stage.output].width = experts.chosen * op.pairs();
      RouteOp& route = result_.ops[route_].route;
      route.norm = op.norm, route.input_pitch = op.matrix.padded_inputs();
      result_.dataflow.steps[route_].inputs.push_back(stage.input);
    }
    op.adds_residual = stage.aux && !stage.post_norm.norm;

    const auto add_branch = [&] { return add_value({stage.outputs(), ValueType::kFloat32}); };
    ValueId branch = stage.post_norm.norm ? add_branch() : stage.output;
    Access access{{stage.input, experts.routing}, branch};
    if (op.adds_residual) access.inputs.push_back(*stage.aux), access.in_place = stage.aux;
    if (experts.shared && !experts.shared_norm) access.inputs.push_back(*experts.shared);
    append(OpKind::kExperts, stage.name, output_tiles(op), access).experts = op;

    if (experts.shared_norm) {
      const ValueId shared = add_branch(), both = add_branch();
      add_post_norm({experts.shared_norm}, {{experts.shared.value()}, shared});
      add_post_norm({experts.routed_norm}, {{std::exchange(branch, both), shared}, both});
    }
    if (stage.post_norm.norm)
      add_post_norm(stage.post_norm, {{branch, stage.aux.value()}, stage.output, stage.aux});
  }

  void add(const Attention& stage) {
    constexpr int kUsualSplits = 3;  // a guess, which only steers where the next op starts
    const HeadShape shape = stage.shape;
    const PageLayout::Layer& layer = target_.page.layers[stage.cache];
    const auto [keys, values] = newest_[stage.cache];
    const int group_items = ceil_div(shape.group(), kItemHeads);
    const bool has_own_splits = stage.window > 0 && stage.window <= kLargestOwnWindow;
    append(OpKind::kAttention, "attention", kUsualSplits * shape.kv_heads,
           {{stage.queries, keys.value, values.value}, stage.output})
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
        .first_gate = shape.gated ? shape.heads * shape.head_size : 0,
        .window_splits = has_own_splits ? splits_in_window(stage.window) : 0,
        .query_pitch = pitch_of(stage.queries),
        .output_pitch = pitch_of(stage.output),
        .sinks = weights_.sinks(stage),
        .keys = unbound(keys),
        .values = unbound(values),
    };
    result_.ops.back().block_size = stage.block_size;
  }

  void add(const Recurrence& stage) {
    RecurrenceOp op = weights_.recurrence(stage.rule);
    op.tables = result_.state_tables;
    op.first_block = stage.first_block;
    op.channels = unbound(stage.channels), op.z = unbound(stage.z);
    op.b = unbound(stage.b), op.a = unbound(stage.a);
    op.output_pitch = pitch_of(stage.output);
    append(OpKind::kRecurrence, "recurrence", op.shape.value_heads, access_of(stage)).recurrence =
        op;
  }

  void add(const Normalize& stage) { add_post_norm({stage.norm}, access_of(stage)); }

  void add(const Sample& stage) {
    result_.maps_logits = !stage.logit_of.empty();
    if (!result_.maps_logits) return;
    result_.logit_of = weights_.place<int32_t>(stage.logit_of.size(), [&](std::span<int32_t> to) {
      std::ranges::copy(stage.logit_of, to.begin());
    });
  }

  // Each op starts with the CTA after the last one's final work item, which evens out the streams.
  // Each attention layer starts afresh, so that a CTA repeats its duties and has their code in its
  // cache.
  PassOp& append(OpKind kind, const char* name, int work_items, Access access) {
    result_.dataflow.steps.push_back(std::move(access));
    PassOp& op = result_.ops.emplace_back(PassOp{{.kind = kind, .first_cta = next_cta_}, {}, name});
    next_cta_ = (next_cta_ + work_items) % target_.ctas;
    return op;
  }

  ValueId add_value(Value value) {
    result_.dataflow.values.push_back(value);
    return static_cast<ValueId>(result_.dataflow.values.size()) - 1;
  }

  int pitch_of(ValueId value) const {
    return round_up(result_.dataflow.values[value].width, kBlockColumns);
  }

  InputColumns unbound(Columns columns) const {
    return {nullptr, pitch_of(columns.value), columns.first};
  }

  RowOrder rotary_order(const CacheWrite& write) const {
    const int size = write.shape.head_size;
    return {.head_size = size,
            .rotary_span = write.rope ? plan_.ropes[*write.rope].span_in(size) : size};
  }

  // For each part. A gate lies beside its up, and an element of a query or key beside RoPE's
  // partner.
  std::vector<RowOrder> row_orders(const Linear& stage) const {
    if (stage.gated()) return {{.first = 0, .stride = 2}, {.first = 1, .stride = 2}};
    const CacheWrite& write = stage.cache_write;
    std::vector<RowOrder> orders;
    int first = 0;
    for (const Projection& part : stage.parts_of(0)) {
      RowOrder order;
      if (stage.epilogue == Epilogue::kAppendToCache) {
        const int head = write.first_head + first / write.shape.head_size;
        if (head < write.shape.first_value()) order = rotary_order(write);
        if (head == 0 && write.shape.gated) order.gated_heads = write.shape.heads;
      }
      order.first = std::exchange(first, first + part.weight.rows());
      orders.push_back(order);
    }
    return orders;
  }

  void note_newest_tokens(const Linear& stage) {
    const CacheWrite& write = stage.cache_write;
    const auto note = [&](int head, Columns& columns) {
      const int first = (head - write.first_head) * write.shape.head_size;
      if (first >= 0 && first < stage.outputs()) columns = {stage.output, first};
    };
    note(write.shape.first_key(), newest_[write.cache].keys);
    note(write.shape.first_value(), newest_[write.cache].values);
  }

  std::byte* in_first_page(size_t offset) const {
    return target_.pool == nullptr ? nullptr : target_.pool + offset;
  }

  size_t table_entries() const { return static_cast<size_t>(config_.slots) * result_.table_pitch; }

  const int32_t* tables_from(size_t entry) const {
    return target_.uploader == nullptr ? nullptr : result_.page_tables + entry;
  }

  PageTables tables_of(int cache) const {
    return {tables_from(target_.page.groups.group_of[cache] * table_entries()),
            result_.table_pitch};
  }

  void place_tables() {
    result_.table_pitch = ceil_div(config_.max_context, kPageTokens);
    StateTables& states =
        result_.state_tables = {.pool = in_first_page(0),
                                .page_bytes = static_cast<unsigned>(target_.page.bytes),
                                .pages = config_.state_pages,
                                .page_blocks = target_.page.state_blocks};
    const size_t of_caches = target_.page.groups.count() * table_entries();
    result_.table_entries = of_caches + static_cast<size_t>(config_.slots) * states.pitch();
    result_.page_tables = target_.model != nullptr
                              ? target_.model->page_tables
                              : target_.scratch.allocate<int32_t>(result_.table_entries);
    states.entries = tables_from(of_caches);
  }

  CacheTarget cache_target(const Linear& stage) const {
    const CacheWrite& write = stage.cache_write;
    const PageLayout::Layer& layer = target_.page.layers[write.cache];
    return {.cache = in_first_page(layer.offset),
            .tables = tables_of(write.cache),
            .rope = write.rope ? ropes_[*write.rope] : RopeTables{},
            .layout = layer.layout,
            .head_size = write.shape.head_size,
            .first_key = write.shape.first_key() - write.first_head,
            .heads = stage.outputs() / write.shape.head_size,
            .key_factor = 1 / write.scales.key,
            .value_factor = 1 / write.scales.value};
  }

  QuantizedProduct place_quantized(const Linear& stage, const PackedMatrix& first_copy,
                                   std::span<const RowOrder> orders) {
    if (stage.prefill_quantizer.type == QuantType::kNone) return {};
    if (stage.inputs() > kMaxQuantizedInputs) {
      fail<ModelError>("a matrix has ", stage.inputs(), " inputs, and the GPU quantises up to ",
                       kMaxQuantizedInputs, ". Use prefill \"exact\"");
    }
    if (!stage.prefill_copy)
      return {stage.prefill_quantizer, first_copy, stage.encoding.format.per_channel};
    return {stage.prefill_quantizer, weights_.matrix(stage, *stage.prefill_copy, orders), true};
  }

  // Where queries are scaled by their position, the factor rides on a second table.
  RopeTables place_rope(const Rope& rope) const {
    const size_t entries = static_cast<size_t>(rope.pairs()) * config_.max_context;
    const size_t for_queries = rope.query_beta == 0 ? 0 : entries;
    const float* tables =
        WeightPlacer(target_.scratch, target_.uploader, config_.dtype)
            .place<float>(2 * (entries + for_queries), [&](std::span<float> to) {
              fill_rope_table(rope, to.first(2 * entries));
              for (size_t i = 0; i < 2 * for_queries; ++i)
                to[2 * entries + i] =
                    to[i] * query_factor(rope, static_cast<int>(i / 2 / rope.pairs()));
            });
    return {reinterpret_cast<const float2*>(tables), rope.pairs(), static_cast<int>(for_queries)};
  }

  const Plan& plan_;
  const BackendConfig& config_;
  const LoweringTarget& target_;
  WeightPlacer weights_;
  LoweredPlan result_;
  std::vector<RopeTables> ropes_;
  std::vector<NewestTokens> newest_;  // by cache
  int next_cta_ = 0;
  size_t route_ = 0;  // the latest such op
};

}  // namespace

LoweredPlan lower(const Plan& plan, const BackendConfig& config, const LoweringTarget& target) {
  return Lowering(plan, config, target).run();
}

}  // namespace warpfuse::cuda
