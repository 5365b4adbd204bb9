#include "cpu/resident_plan.h"

#include <algorithm>
#include <cmath>

#include "cpu/kernels.h"
#include "model/rope_table.h"

namespace warpfuse::cpu {
namespace {

// About as many weights are packed between two polls.
constexpr int kWeightsPerPoll = 1 << 22;

// Where the rows of some parts lie in the panels of one matrix, or of each expert's in turn.
struct Arrangement {
  std::span<const Projection> parts;
  bool gated = false;  // as in PackedLinear
  int matrices = 1;

  std::span<const Projection> parts_of(int matrix) const {
    const size_t count = parts.size() / matrices;
    return parts.subspan(matrix * count, count);
  }

  // Both are of one matrix.
  int panels() const { return ceil_div(rows(), kPanelRows); }
  int rows() const {
    if (gated) return 2 * round_up(parts.front().weight.rows(), kPanelRows / 2);
    int rows = 0;
    for (const Projection& part : parts_of(0)) rows += part.weight.rows();
    return rows;
  }

  // Calls visit(part, its rows, the first one's row in the panel) for what each part has there.
  template <class Visitor>
  void for_each_slice(int panel, const Visitor& visit) const {
    const int height = gated ? kPanelRows / 2 : kPanelRows;
    int top = panel % panels() * height;  // the row of this part that the panel would start with
    int place = 0;
    for (const Projection& part : parts_of(panel / panels())) {
      const int begin = std::max(top, 0);
      const int end = std::min(top + height, part.weight.rows());
      if (begin < end) visit(part, Range{begin, end}, place + begin - top);
      if (gated) {
        place += height;
      } else {
        top -= part.weight.rows();
      }
    }
  }
};

// Relies on the arena's memory being zero, for padding and for absent biases.
class Loader {
 public:
  Loader(const BackendConfig& config, Arena& arena, ThreadPool* pool, const ResidentPlan* model)
      : config_(config), arena_(arena), pool_(pool), model_(model) {}

  PackedMatrix matrix(const Arrangement& source, const Encoding& encoding) {
    PackedMatrix packed{.dtype = config_.dtype,
                        .rows = source.rows(),
                        .columns = source.parts.front().weight.columns(),
                        .format = encoding.format};
    packed.data = arena_.allocate<std::byte>(source.matrices * packed.bytes());
    if (!copies()) return packed;

    const int panels = source.matrices * packed.panels();
    const auto pack = [&](int panel) {
      std::vector<PanelSlice> slices;
      source.for_each_slice(panel, [&](const Projection& part, Range rows, int place) {
        slices.push_back({part.weight.slice_rows(rows.begin, rows.end - rows.begin), place});
      });
      packed.pack_panel(panel, slices, encoding);
    };
    const int step =
        round_up(ceil_div(kWeightsPerPoll / kPanelRows, packed.columns), pool_->threads());
    for (int first = 0; first < panels; first += step) {
      if (config_.poll) config_.poll();
      pool_->parallel_for(std::min(step, panels - first), [&](int panel) { pack(first + panel); });
    }
    return packed;
  }

  PackedMatrix table(const Matrix& source, const Encoding& encoding = {}) {
    const Projection only{source};
    return matrix({{&only, 1}}, encoding);
  }

  PackedEmbed embed(const Embed& stage) {
    if (stage.borrowed) {
      const auto& lent = std::get<PackedEmbed>(model_->stages.front());
      return {lent.tokens, {}, lent.column_scales, stage.output, stage.scale};
    }
    const PackedMatrix tokens = table(stage.tokens, stage.encoding);
    if (embedding_.rows == 0) embedding_ = tokens;
    return {tokens, stage.positions ? table(stage.positions) : PackedMatrix{},
            copy(stage.encoding.column_scales), stage.output, stage.scale};
  }

  PackedLinear linear(const Linear& stage) {
    const Arrangement weights{stage.parts, stage.gated(), stage.matrices()};
    const bool biased =
        std::ranges::any_of(stage.parts, [](const Projection& part) { return part.bias.data; });
    const std::vector<int32_t>& order = stage.encoding.input_order;
    PackedLinear packed{.input = stage.input,
                        .prologue = norm(stage.prologue),
                        .matrix = matrix_of(stage, weights),
                        .bias = bias(weights, biased ? weights.matrices : 1),
                        .epilogue = stage.epilogue,
                        .activation = stage.activation,
                        .aux = stage.aux,
                        .cache_write = stage.cache_write,
                        .post_norm = {norm(stage.post_norm.norm), stage.post_norm.scale},
                        .output = stage.output,
                        .input_order = {copy(order), order.size()},
                        .prefill_quantizer = stage.prefill_quantizer,
                        .experts = stage.experts};
    packed.prefill_matrix =
        stage.prefill_copy ? matrix(weights, *stage.prefill_copy) : packed.matrix;
    packed.cache_write.query_norm = norm(stage.cache_write.query_norm);
    packed.cache_write.key_norm = norm(stage.cache_write.key_norm);
    packed.cache_write.value_norm = norm(stage.cache_write.value_norm);
    if (packed.experts) {
      packed.experts->routed_norm = norm(packed.experts->routed_norm);
      packed.experts->shared_norm = norm(packed.experts->shared_norm);
      packed.expert_outputs = stage.parts.front().weight.rows();
      packed.expert_bias_stride = biased ? weights.panels() * kPanelRows : 0;
    }
    return packed;
  }

  Attention attention(Attention stage) {
    stage.sinks = vector(stage.sinks);
    return stage;
  }

  Normalize normalize(Normalize stage) {
    stage.norm = norm(stage.norm);
    return stage;
  }

  Route route(Route stage) {
    stage.rule.scales = vector(stage.rule.scales);
    return stage;
  }

  PackedRecurrence recurrence(const Recurrence& stage) {
    const DeltaRule& rule = stage.rule;
    const DeltaShape shape = rule.shape;
    const int channels = shape.channels();
    const auto size = static_cast<float>(shape.key_size);
    const auto rms_norm = [&](float gain) {
      const float* gains = generate(shape.key_size, [&](int /*index*/) { return gain; });
      return Norm{NormKind::kRms, kDeltaEpsilon / size,
                  TensorView::of_floats(gains, 1, shape.key_size)};
    };
    const auto tap = [&](int index) {
      return rule.convolution.at(index % channels, index / channels);
    };
    const auto rate = [&](int head) { return std::exp(rule.a_log.at(0, head)); };
    return {.shape = shape,
            .taps = generate(kConvolutionTaps * channels, tap),
            .decay_rates = generate(shape.value_heads, rate),
            .dt_bias = floats(rule.dt_bias),
            .query_norm = rms_norm(1 / size),
            .key_norm = rms_norm(1 / std::sqrt(size)),
            .norm = norm(rule.norm),
            .channels = stage.channels,
            .z = stage.z,
            .b = stage.b,
            .a = stage.a,
            .first_block = stage.first_block,
            .output = stage.output};
  }

  const float* rope_table(const Rope& rope) {
    const size_t size = 2 * rope.inverse_frequencies.size() * config_.max_context;
    auto* table = arena_.allocate<float>(size);
    if (copies()) fill_rope_table(rope, {table, size});
    return table;
  }

  // Null for an empty vector.
  template <class Element>
  const Element* copy(const std::vector<Element>& source) {
    if (source.empty()) return nullptr;
    auto* target = arena_.allocate<Element>(source.size());
    if (copies()) std::ranges::copy(source, target);
    return target;
  }

 private:
  bool copies() const { return pool_ != nullptr; }

  PackedMatrix matrix_of(const Linear& stage, const Arrangement& weights) {
    if (stage.borrowed) return std::get<PackedLinear>(model_->stages.back()).matrix;
    return stage.tied ? embedding_ : matrix(weights, stage.encoding);
  }

  static void widen(const TensorView& vector, Range range, float* values) {
    for (int index = range.begin; index < range.end; ++index) *values++ = vector.at(0, index);
  }

  const float* bias(const Arrangement& source, int matrices) {
    const int rows = matrices * source.panels() * kPanelRows;
    auto* values = arena_.allocate<float>(rows);
    for (int first = 0; copies() && first < rows; first += kPanelRows) {
      source.for_each_slice(first / kPanelRows,
                            [&](const Projection& part, Range range, int place) {
                              if (part.bias) widen(part.bias, range, values + first + place);
                            });
    }
    return values;
  }

  template <class ValueAt>
  const float* generate(int count, const ValueAt& value_at) {
    auto* values = arena_.allocate<float>(count);
    for (int index = 0; copies() && index < count; ++index) values[index] = value_at(index);
    return values;
  }

  const float* floats(const TensorView& vector) {
    return generate(static_cast<int>(vector.columns),
                    [&](int index) { return vector.at(0, index); });
  }

  TensorView vector(const TensorView& source) {
    return source ? TensorView::of_floats(floats(source), 1, source.columns) : TensorView{};
  }

  Norm norm(const Norm& source) {
    return {source.kind, source.epsilon, vector(source.gain), vector(source.bias)};
  }

  const BackendConfig& config_;
  Arena& arena_;
  ThreadPool* pool_;
  const ResidentPlan* model_;
  PackedMatrix embedding_;  // the first, which a head may be tied to
};

}  // namespace

ResidentPlan make_resident(const Plan& plan, const BackendConfig& config, Arena& arena,
                           ThreadPool* pool, const ResidentPlan* model) {
  Loader loader(config, arena, pool, model);
  ResidentPlan resident;
  for (const Rope& rope : plan.ropes) resident.ropes.push_back({rope, loader.rope_table(rope)});

  std::vector<ResidentStage>& stages = resident.stages;
  for (const Stage& stage : plan.stages) {
    std::visit(
        Overloaded{[&](const Embed& embed) { stages.emplace_back(loader.embed(embed)); },
                   [&](const Linear& linear) { stages.emplace_back(loader.linear(linear)); },
                   [&](const Attention& step) { stages.emplace_back(loader.attention(step)); },
                   [&](const Recurrence& step) { stages.emplace_back(loader.recurrence(step)); },
                   [&](const Route& route) { stages.emplace_back(loader.route(route)); },
                   [&](const Normalize& step) { stages.emplace_back(loader.normalize(step)); },
                   [](const Sample&) {}},
        stage);
  }
  return resident;
}

}  // namespace warpfuse::cpu
