#include "cpu/resident_plan.h"

#include <algorithm>

#include "model/rope_table.h"

namespace warpfuse::cpu {
namespace {

// Each thread packs this many panels between two polls.
constexpr int kPanelsPerPoll = 64;

// Relies on the arena's memory being zero, for padding and for absent biases.
class Loader {
 public:
  Loader(const BackendConfig& config, Arena& arena, ThreadPool* pool)
      : config_(config), arena_(arena), pool_(pool) {}

  PackedMatrix matrix(const std::vector<Matrix>& parts, const Encoding& encoding = {}) {
    PackedMatrix packed{
        .dtype = config_.precision, .columns = parts.front().columns(), .format = encoding.format};
    for (const Matrix& part : parts) packed.rows += part.rows();
    packed.data = arena_.allocate<std::byte>(packed.bytes());
    packed.scales = arena_.allocate<GroupScale>(packed.scale_count());
    if (!copies()) return packed;

    const int panels = packed.padded_rows() / kPanelRows;
    const int step = kPanelsPerPoll * pool_->threads();
    for (int first = 0; first < panels; first += step) {
      if (config_.poll) config_.poll();
      pool_->parallel_for(std::min(step, panels - first),
                          [&](int panel) { packed.pack_panel(first + panel, parts, encoding); });
    }
    return packed;
  }

  PackedLinear linear(const Linear& stage) {
    std::vector<Matrix> weights;
    weights.reserve(stage.parts.size());
    for (const Projection& part : stage.parts) weights.push_back(part.weight);
    const std::vector<int32_t>& order = stage.encoding.input_order;
    PackedLinear packed{stage.input, norm(stage.prologue), matrix(weights, stage.encoding),
                        bias(stage), stage.epilogue,       {copy(order), order.size()}};
    packed.prompt_inputs = stage.prompt_inputs;
    packed.prompt_matrix = stage.prompt_copy ? matrix(weights, *stage.prompt_copy) : packed.matrix;
    if (auto* append = std::get_if<AppendToCache>(&packed.epilogue)) {
      append->query_norm = norm(append->query_norm);
      append->key_norm = norm(append->key_norm);
    }
    return packed;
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

  static void widen(const TensorView& vector, float* values) {
    for (int64_t index = 0; index < vector.columns; ++index) values[index] = vector.at(0, index);
  }

  const float* bias(const Linear& stage) {
    auto* values = arena_.allocate<float>(round_up(stage.outputs(), kPanelRows));
    int64_t first = 0;
    for (const Projection& part : stage.parts) {
      if (copies() && part.bias) widen(part.bias, values + first);
      first += part.weight.rows();
    }
    return values;
  }

  TensorView vector(const TensorView& source) {
    if (!source) return {};
    auto* values = arena_.allocate<float>(source.columns);
    if (copies()) widen(source, values);
    return {DType::kF32, reinterpret_cast<std::byte*>(values), 1, source.columns, source.columns};
  }

  Norm norm(const Norm& source) {
    return {source.kind, source.epsilon, vector(source.gain), vector(source.bias)};
  }

  const BackendConfig& config_;
  Arena& arena_;
  ThreadPool* pool_;
};

}  // namespace

ResidentPlan make_resident(const Plan& plan, const BackendConfig& config, Arena& arena,
                           ThreadPool* pool) {
  Loader loader(config, arena, pool);
  ResidentPlan resident{plan.dimensions};
  for (const Rope& rope : plan.ropes) resident.ropes.push_back(loader.rope_table(rope));

  for (const Stage& stage : plan.layers()) {
    if (const auto* linear = std::get_if<Linear>(&stage)) {
      resident.layers.emplace_back(loader.linear(*linear));
    } else {
      resident.layers.emplace_back(std::get<Attention>(stage));
    }
  }
  resident.head = loader.linear(plan.head());

  const Embed& embed = plan.embed();
  resident.embed.tokens =
      plan.tied() ? resident.head.matrix : loader.matrix({embed.tokens}, embed.encoding);
  resident.embed.column_scales = loader.copy(embed.encoding.column_scales);
  if (embed.positions) resident.embed.positions = loader.matrix({embed.positions});
  return resident;
}

}  // namespace warpfuse::cpu
