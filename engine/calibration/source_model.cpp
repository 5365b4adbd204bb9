#include "calibration/source_model.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "core/error.h"

namespace warpfuse::calibration {
namespace {

// What the plan reads, but for its layers' matrices. Some views are empty, and some repeat.
std::vector<TensorView> other_views(const Plan& plan) {
  std::vector<TensorView> views = {plan.embed().tokens, plan.embed().positions,
                                   plan.head().parts.front().weight.floats()};
  for (const Stage& stage : plan.stages) {
    const auto* linear = std::get_if<Linear>(&stage);
    if (linear == nullptr) continue;
    const auto add = [&](const Norm& norm) { views.insert(views.end(), {norm.gain, norm.bias}); };
    add(linear->prologue);
    for (const Projection& part : linear->parts) views.push_back(part.bias);
    add(linear->cache_write.query_norm);
    add(linear->cache_write.key_norm);
  }
  return views;
}

// The part that a gate multiplies, if the stage has one.
std::vector<TensorView> gated_views(const Linear& stage) {
  if (!stage.gated()) return {};
  return {stage.parts.back().weight.floats(), stage.parts.back().bias};
}

}  // namespace

SourceModel::SourceModel(const std::filesystem::path& model)
    : checkpoint_(open_checkpoint(model)),
      tensors_(std::static_pointer_cast<const StoredTensors>(checkpoint_.spec.storage)),
      plan_(make_plan(checkpoint_.spec)) {
  auto first = plan_.stages.cbegin() + 1;
  for (auto stage = first; stage != plan_.stages.cend(); ++stage) {
    const auto* linear = std::get_if<Linear>(&*stage);
    if (linear == nullptr) continue;
    if (std::ranges::any_of(linear->parts, [](auto& part) { return !part.weight.floats(); })) {
      fail<ModelError>(model.string(), " is quantised already; give the model it was made from");
    }
    if (linear->epilogue != Epilogue::kAddResidual) continue;
    const auto& opening = std::get<Linear>(*first);
    sublayers_.push_back({
        .stages = {first, stage + 1},
        .first = describe(opening, std::array{opening.prologue.gain, opening.prologue.bias}),
        .last = describe(*linear, gated_views(opening)),
    });
    first = stage + 1;
  }
}

std::vector<NamedTensor> SourceModel::other_tensors() const {
  return tensors_holding(other_views(plan_));
}

void SourceModel::embed(std::span<const int32_t> tokens, float* residual) const {
  const Dimensions& size = plan_.dimensions;
  const Embed& embed = plan_.embed();
  if (std::ssize(tokens) > size.max_positions) {
    fail<std::invalid_argument>("a sequence is longer than the model's context");
  }
  for (int position = 0; position < std::ssize(tokens); ++position) {
    const int32_t token = tokens[position];
    if (token < 0 || token >= size.vocab_size) {
      fail<ModelError>("the tokenizer gave the id ", token, ", but the model has ", size.vocab_size,
                       " tokens; use the tokenizer.json that came with these weights");
    }
    for (int column = 0; column < size.hidden_size; ++column) {
      *residual++ = embed.tokens.at(token, column) +
                    (embed.positions ? embed.positions.at(position, column) : 0);
    }
  }
}

NamedTensor SourceModel::tensor_holding(const TensorView& part) const {
  const auto& [name, entry] = tensors_->entry_at(part.data);
  const int64_t columns = entry.shape.back();
  const int64_t rows = entry.shape.size() == 1 ? 1 : entry.shape.front();
  const TensorView whole{part.dtype, entry.bytes.data(), rows, columns, columns};
  if (part.column_stride == 1) return {name, entry.shape, whole, tensors_.get()};
  return {name, {columns, rows}, whole.transposed(), tensors_.get()};
}

// Each is listed once, and empty views are left out.
std::vector<NamedTensor> SourceModel::tensors_holding(std::span<const TensorView> parts) const {
  std::vector<NamedTensor> tensors;
  for (const TensorView& part : parts) {
    if (!part) continue;
    NamedTensor tensor = tensor_holding(part);
    if (std::ranges::count(tensors, tensor.name, &NamedTensor::name) == 0) {
      tensors.push_back(std::move(tensor));
    }
  }
  return tensors;
}

LinearSpec SourceModel::describe(const Linear& stage, std::span<const TensorView> producers) const {
  std::vector<TensorView> weights;
  weights.reserve(stage.parts.size());
  for (const Projection& part : stage.parts) weights.push_back(part.weight.floats());
  return {tensors_holding(weights), tensors_holding(producers)};
}

}  // namespace warpfuse::calibration
