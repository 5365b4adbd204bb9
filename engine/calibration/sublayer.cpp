#include "calibration/sublayer.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "core/error.h"

namespace warpfuse::calibration {
namespace {

void replace_weights(Stage& stage, std::span<const float> weights) {
  auto& linear = std::get<Linear>(stage);
  const int inputs = linear.inputs();
  if (weights.size() != static_cast<size_t>(linear.outputs()) * inputs) {
    fail<std::invalid_argument>("the weights are not [", linear.outputs(), ", ", inputs, ']');
  }
  const TensorView stacked = TensorView::of_floats(weights.data(), linear.outputs(), inputs);
  int first = 0;
  for (Projection& part : linear.parts) {
    part.weight = stacked.slice_rows(first, part.weight.rows());
    first += part.weight.rows();
  }
}

Plan plan_of(const SourceModel& model, int index, const SublayerOptions& options) {
  const std::span<const Stage> stages = model.sublayers().at(index).stages;
  Plan plan{.ropes = model.plan().ropes,
            .values = model.plan().values,
            .stages = {stages.begin(), stages.end()},
            .outputs = {std::get<Linear>(stages.back()).output}};
  for (Stage& stage : plan.stages) {
    if (auto* attention = std::get_if<Attention>(&stage)) attention->cache = 0;
  }
  for_each_linear(plan.stages, [](Linear& stage) { stage.cache_write.cache = 0; });
  replace_weights(plan.stages.front(), options.first_weights);
  replace_weights(plan.stages.back(), options.last_weights);
  return plan;
}

void copy_rows(cpu::Rows from, cpu::Rows to, int count, size_t width) {
  for (int row = 0; row < count; ++row) std::copy_n(from[row], width, to[row]);
}

}  // namespace

Sublayer::Resident::Resident(const Plan& source, int length, Arena arena, ThreadPool* pool)
    : config{.max_context = length, .pages = ceil_div(length, kPageTokens)},
      plan(cpu::make_resident(source, config, arena, pool)),
      pages(source, config, arena),
      activations(source, length, length, arena),
      bytes(arena.used()) {}

Sublayer::Sublayer(const SourceModel& model, int index, const SublayerOptions& options)
    : Sublayer(plan_of(model, index, options), options) {}

Sublayer::Sublayer(const Plan& plan, const SublayerOptions& options)
    : pool_(options.threads),
      memory_(Resident(plan, options.length, Arena(), nullptr).bytes),
      resident_(plan, options.length, Arena(memory_.data(), memory_.size()), &pool_),
      pages_(resident_.config.pages),
      input_(std::get<Linear>(plan.stages.front()).input),
      output_(plan.outputs.front()),
      first_width_(plan.values[input_].width),
      last_width_(std::get<Linear>(plan.stages.back()).inputs()) {
  std::iota(pages_.begin(), pages_.end(), 0);
  for (int position = 0; position < options.length; ++position) {
    sequence_.push_back({.position = position, .tables = &pages_});
  }
}

void Sublayer::run(const SublayerRows& rows, const std::function<void()>& poll) {
  const auto length = static_cast<int>(sequence_.size());
  const size_t sequences = rows.residual.size() / first_width_ / length;
  const auto fits = [&](std::span<float> values, size_t width) {
    return values.empty() || values.size() == sequences * length * width;
  };
  if (!fits(rows.residual, first_width_) || !fits(rows.first_inputs, first_width_) ||
      !fits(rows.last_inputs, last_width_)) {
    fail<std::invalid_argument>("the rows are not whole sequences of the sublayer's widths");
  }

  cpu::Rows first_inputs{rows.first_inputs.data(), first_width_};
  cpu::Rows last_inputs{rows.last_inputs.data(), last_width_};
  cpu::Executor executor(resident_.plan, resident_.pages, resident_.activations,
                         cpu::chosen_kernels(), pool_);
  executor.observe([&](const cpu::PackedLinear& stage, cpu::Rows inputs, int count) {
    poll();
    const bool is_first = stage.input == input_;
    if ((is_first ? rows.first_inputs : rows.last_inputs).empty()) return;
    cpu::Rows& next = is_first ? first_inputs : last_inputs;
    copy_rows(inputs, next, count, next.stride);
    next = next.from(count);
  });

  for (size_t sequence = 0; sequence < sequences; ++sequence) {
    const cpu::Rows residual{&rows.residual[sequence * length * first_width_], first_width_};
    copy_rows(residual, resident_.activations.values[input_], length, first_width_);
    executor.run(resident_.plan.stages, sequence_);
    copy_rows(resident_.activations.values[output_], residual, length, first_width_);
  }
}

}  // namespace warpfuse::calibration
