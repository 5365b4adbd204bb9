#include "calibration/sublayer.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "core/error.h"

namespace warpfuse::calibration {
namespace {

void replace_weights(Linear& stage, const LinearSpec& spec, std::span<const float> weights) {
  const int inputs = stage.inputs();
  int rows = 0;
  for (const auto* tensors : {&spec.matrices, &spec.kept}) {
    for (const NamedTensor& tensor : *tensors) rows += tensor.values.rows();
  }
  if (weights.size() != static_cast<size_t>(rows) * inputs) {
    fail<std::invalid_argument>("the weights are not [", rows, ", ", inputs, ']');
  }
  const Matrix stacked = TensorView::of_floats(weights.data(), rows, inputs);
  for (size_t index = 0; Projection& part : stage.parts) {
    part.weight = stacked.gather_rows(spec.rows_of_parts[index++]);
  }
}

// What the sublayer needs of other layers is computed ahead of it, with their stored matrices.
Plan plan_of(const SourceModel& model, const SublayerSpec& spec, const SublayerOptions& options) {
  Plan plan{.ropes = model.plan().ropes,
            .values = model.plan().values,
            .stages = {spec.stages.begin(), spec.stages.end()},
            .outputs = {spec.last_stage().output}};
  replace_weights(std::get<Linear>(plan.stages.front()), spec.first, options.first_weights);
  replace_weights(std::get<Linear>(plan.stages.back()), spec.last, options.last_weights);
  if (spec.cache_of)
    plan.stages.insert(plan.stages.begin(), model.dense_sublayer(*spec.cache_of).stages.front());
  if (!spec.layer_input.empty()) plan.stages.insert(plan.stages.begin(), spec.layer_input.back());
  for (Stage& stage : plan.stages) {
    if (auto* linear = std::get_if<Linear>(&stage)) linear->cache_write.cache = 0;
    if (auto* attention = std::get_if<Attention>(&stage)) attention->cache = 0;
    if (auto* recurrence = std::get_if<Recurrence>(&stage)) recurrence->first_block = 0;
  }
  return plan;
}

BackendConfig config_for(const Plan& plan, int length) {
  BackendConfig config{.max_context = length};
  config.state_pages = cpu::state_pages(plan, config);
  config.pages = ceil_div(length, kPageTokens) + config.state_pages;
  return config;
}

void copy_rows(cpu::Rows from, cpu::Rows to, int count, size_t width) {
  for (int row = 0; row < count; ++row) std::copy_n(from[row], width, to[row]);
}

}  // namespace

Sublayer::Resident::Resident(const Plan& source, int length, Arena arena, ThreadPool* pool)
    : config(config_for(source, length)),
      plan(cpu::make_resident(source, config, arena, pool)),
      pages(source, config, arena),
      activations(source, length, length, arena),
      bytes(arena.used()) {}

Sublayer::Sublayer(const SourceModel& model, int index, const SublayerOptions& options)
    : Sublayer(model, model.dense_sublayer(index),
               plan_of(model, model.dense_sublayer(index), options), options) {}

Sublayer::Sublayer(const SourceModel& model, const SublayerSpec& spec, const Plan& plan,
                   const SublayerOptions& options)
    : model_(model),
      spec_(spec),
      pool_(options.threads),
      memory_(Resident(plan, options.length, Arena(), nullptr).bytes),
      resident_(plan, options.length, Arena(memory_.data(), memory_.size()), &pool_),
      pages_(resident_.config.pages),
      first_width_(spec.first_stage().inputs()),
      last_width_(spec.last_stage().inputs()) {
  std::iota(pages_.begin(), pages_.end(), 0);
  for (int position = 0; position < options.length; ++position) {
    sequence_.push_back({.position = position, .tables = &pages_});
  }
}

void Sublayer::run(const SublayerRows& rows, const std::function<void()>& poll) {
  const auto length = static_cast<int>(sequence_.size());
  const size_t count = rows.tokens.size();
  const auto fits = [&](std::span<float> values, size_t width, bool needed = false) {
    return (values.empty() && !needed) || values.size() == count * width;
  };
  if (count % length != 0 || !fits(rows.residual, first_width_, /*needed=*/true) ||
      !fits(rows.cache_residual, first_width_, /*needed=*/spec_.cache_of.has_value()) ||
      !fits(rows.first_inputs, first_width_) || !fits(rows.last_inputs, last_width_)) {
    fail<std::invalid_argument>("the rows are not whole sequences of the sublayer's widths");
  }

  cpu::Rows first_inputs{rows.first_inputs.data(), first_width_};
  cpu::Rows last_inputs{rows.last_inputs.data(), last_width_};
  cpu::Executor executor(resident_.plan, resident_.pages, resident_.activations,
                         cpu::chosen_kernels(), pool_);
  executor.observe([&](const cpu::PackedLinear& stage, cpu::Rows inputs, int count) {
    poll();
    const bool is_first = stage.output == spec_.first_stage().output;
    if (!is_first && stage.output != spec_.last_stage().output) return;
    if ((is_first ? rows.first_inputs : rows.last_inputs).empty()) return;
    cpu::Rows& next = is_first ? first_inputs : last_inputs;
    copy_rows(inputs, next, count, next.stride);
    next = next.from(count);
  });

  const StatePages state = std::span(pages_).last(resident_.config.state_pages);
  for (size_t first = 0; first < count; first += length) {
    load_inputs(rows, first);
    const Segment segment{.tokens = rows.tokens.subspan(first, length), .state = {state}};
    executor.run(resident_.plan.stages, sequence_, {&segment, 1});
    copy_rows(value(spec_.last_stage().output),
              {&rows.residual[first * first_width_], first_width_}, length, first_width_);
  }
}

void Sublayer::load_inputs(const SublayerRows& rows, size_t first_row) {
  const auto length = static_cast<int>(sequence_.size());
  const auto load = [&](std::span<float> residual, const SublayerSpec& reader) {
    copy_rows({&residual[first_row * first_width_], first_width_},
              value(reader.first_stage().input), length, first_width_);
  };
  load(rows.residual, spec_);
  if (spec_.cache_of) load(rows.cache_residual, model_.dense_sublayer(*spec_.cache_of));
  if (spec_.layer_input.empty()) return;
  for (const Embed* stage : {&model_.plan().embed(), &std::get<Embed>(spec_.layer_input.front())}) {
    const cpu::Rows to = value(stage->output);
    model_.embed(*stage, rows.tokens.subspan(first_row, length), to[0], to.stride);
  }
}

}  // namespace warpfuse::calibration
