// Each kind of drafter is an ordinary decoder with a few more stages, in its plan or the model's.
#include <utility>

#include "model/drafter_spec.h"

namespace warpfuse {
namespace {

// The stored codes of a model stand for a precision too.
WeightRecipe recipe_of_drafter(WeightRecipe recipe, const Plan& model, const Plan& drafter) {
  recipe.prefill_type = QuantType::kNone;
  const WeightFormat format = layer_format(model);
  if (recipe.type || !format.quantized() || stored_layer_format(drafter).quantized()) return recipe;
  recipe.type = bits_of(format.type) <= 4 ? QuantType::kInt4 : QuantType::kInt8;
  return recipe;
}

// The Linear that adds a layer's attention to the residual, or after the last layer the head. Ahead
// of it the layer's input is still there, and a new stage parts no two that a back end would fuse.
size_t last_reader_of_input(const Plan& plan, int layer) {
  size_t index = 0;
  for (int passed = 0; index < plan.head_stage() && passed <= layer; ++index) {
    passed += mixes_rows(plan.stages[index]) ? 1 : 0;
  }
  return index;
}

class DrafterBuilder {
 public:
  DrafterBuilder(const DrafterSpec& spec, Plan& model)
      : spec_(spec), model_(model), plan_(make_plan(spec.model, model.caches().size())) {
    plan_.embed().borrowed = plan_.embed().tokens.same_view(model.embed().tokens);
    Linear& head = plan_.head();
    head.borrowed = head.parts.front().weight.same_view(model.head().parts.front().weight);
    head.tied &= !head.borrowed;
    std::get<Sample>(plan_.stages.back()).logit_of = spec.logit_of;
  }

  void build(const WeightRecipe& recipe) && {
    const WeightRecipe own = recipe_of_drafter(recipe, model_, plan_);
    std::visit([&](const auto& kind) { add(kind); }, spec_.kind);
    model_.drafter.insert(model_.drafter.begin(), std::move(plan_));
    for (Plan& plan : model_.drafter) apply_recipe(own, plan);
  }

 private:
  int width() const { return model_.dimensions.hidden_size; }

  static void insert(Plan& plan, size_t index, Stage stage) {
    plan.stages.insert(plan.stages.begin() + static_cast<ptrdiff_t>(index), std::move(stage));
  }

  static void export_hidden_state(Plan& plan) {
    const Linear& head = plan.head();
    plan.exported = plan.add_value(head.inputs(), ValueType::kFloat32);
    insert(plan, plan.head_stage(), Normalize{head.input, head.prologue, *plan.exported});
  }

  // Of an input that is several values side by side, one product takes each and adds to the last.
  Linear part_of_fc(const Matrix& fc, int part, std::optional<ValueId> sum) const {
    return {.name = "fc",
            .parts = {{fc.slice_columns(part * width(), width())}},
            .epilogue = sum ? Epilogue::kAddResidual : Epilogue::kStore,
            .aux = sum};
  }

  void add(const DraftModel& /*model*/) {}

  void add(const MtpHead& mtp) {
    export_hidden_state(model_);
    export_hidden_state(plan_);
    plan_.imported = plan_.add_value(width(), ValueType::kFloat32);

    Linear of_state = part_of_fc(mtp.fc, 1, std::nullopt);
    of_state.input = *plan_.imported;
    of_state.prologue = mtp.hidden_norm;
    of_state.output = plan_.add_value(width(), ValueType::kFloat32);
    Linear of_token = part_of_fc(mtp.fc, 0, of_state.output);
    of_token.input = plan_.add_value(width(), ValueType::kFloat32);
    of_token.prologue = mtp.embedding_norm;
    of_token.output = std::exchange(plan_.embed().output, of_token.input);
    insert(plan_, 1, std::move(of_state));
    insert(plan_, 2, std::move(of_token));
  }

  void add(const DFlashHead& dflash) {
    plan_.max_rows = kDecodeRows;
    for (size_t layer = 0; Stage& stage : plan_.stages) {
      auto* attention = std::get_if<Attention>(&stage);
      if (attention == nullptr || dflash.causal[layer++]) continue;
      attention->block_size = dflash.block_size;
      if (attention->window > 0) attention->window += dflash.block_size;  // counts from the anchor
    }
    add_context(dflash);
    if (dflash.markov_head) add_markov_head(dflash);
  }

  // These stages are small, and the residual stream has outliers, so they never take 4 bits.
  void add_context(const DFlashHead& dflash) {
    const bool quantized = layer_format(model_).quantized();
    size_t place = 0;
    const auto add_to_model = [&](Linear stage, ValueType type) {
      stage.encoding = {quantized ? WeightFormat{QuantType::kInt8, 64} : WeightFormat{}};
      const ValueId output = stage.output = model_.add_value(stage.outputs(), type);
      insert(model_, place++, std::move(stage));
      return output;
    };

    std::optional<ValueId> context;
    for (int part = 0; const int depth : dflash.depths) {
      place = last_reader_of_input(model_, depth);
      const auto& reader = std::get<Linear>(model_.stages[place]);
      Linear stage = part_of_fc(dflash.fc, part++, context);
      stage.input = reader.aux.value_or(reader.input);
      stage.prologue = model_.add_identity(width());
      context = add_to_model(std::move(stage), ValueType::kFloat32);
    }

    const auto rope = static_cast<int>(model_.ropes.size());
    model_.ropes.push_back(plan_.ropes.front());
    for_each_linear(plan_.stages, [&](Linear stage) {
      if (!stage.writes_cache()) return;
      stage.name = "context";
      stage.input = context.value();
      stage.prologue = dflash.context_norm;
      stage.parts.erase(stage.parts.begin());
      stage.cache_write.first_head = stage.cache_write.shape.first_key();
      stage.cache_write.rope = rope;
      add_to_model(std::move(stage), ValueType::kOperand);
    });
  }

  // It takes over the block's Sample.
  void add_markov_head(const DFlashHead& dflash) {
    Sample sample = std::get<Sample>(plan_.stages.back());
    plan_.stages.pop_back();
    plan_.exported = sample.logits;

    const int rank = dflash.markov_embedding.columns();
    Plan markov{.dimensions = plan_.dimensions, .max_rows = kDecodeRows};
    const ValueId embedded = markov.add_value(rank, ValueType::kFloat32);
    markov.imported = markov.add_value(dflash.markov_head.rows(), ValueType::kFloat32);
    sample.logits = markov.add_value(dflash.markov_head.rows(), ValueType::kFloat32);
    markov.outputs = {sample.logits};
    markov.stages = {Embed{.tokens = dflash.markov_embedding, .output = embedded},
                     Linear{.name = "markov",
                            .input = embedded,
                            .prologue = markov.add_identity(rank),
                            .parts = {{dflash.markov_head}},
                            .epilogue = Epilogue::kAddResidual,
                            .aux = markov.imported,
                            .output = sample.logits},
                     sample};
    model_.drafter.push_back(std::move(markov));
  }

  const DrafterSpec& spec_;
  Plan& model_;
  Plan plan_;
};

}  // namespace

void add_drafter(const DrafterSpec& drafter, const WeightRecipe& recipe, Plan& plan) {
  DrafterBuilder(drafter, plan).build(recipe);
}

}  // namespace warpfuse
