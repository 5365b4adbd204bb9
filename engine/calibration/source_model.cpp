#include "calibration/source_model.h"

#include <algorithm>
#include <iterator>
#include <stdexcept>

#include "checkpoint/find_weights.h"
#include "core/error.h"

namespace warpfuse::calibration {
namespace {

// A Linear that reads the residual stream as it is has a gain that no file holds.
std::vector<TensorView> views_of(const Norm& norm) {
  if (norm.kind == NormKind::kGain) return {};
  return {norm.gain, norm.bias};
}

// Some views are empty, and some repeat.
std::vector<TensorView> other_views(const Plan& plan) {
  std::vector<TensorView> views = {plan.embed().tokens.floats(), plan.embed().positions,
                                   plan.head().parts.front().weight.floats()};
  for (const Stage& stage : plan.stages) {
    const auto* linear = std::get_if<Linear>(&stage);
    if (linear == nullptr) continue;
    const auto add = [&](const Norm& norm) {
      std::ranges::copy(views_of(norm), std::back_inserter(views));
    };
    add(linear->prologue);
    add(linear->post_norm.norm);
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

Checkpoint open_safetensors(const std::filesystem::path& model) {
  if (const auto file = find_gguf(model)) {
    fail<ModelError>(file->string(), " is a GGUF file, which runs as it is and cannot be ",
                     "quantised here; give the safetensors model that it was made from");
  }
  return open_checkpoint(model);
}

}  // namespace

std::vector<float> SublayerSpec::branch_gains() const {
  const auto& [norm, scale] = last_stage().post_norm;
  std::vector<float> gains(norm.gain.columns);
  for (int column = 0; float& gain : gains) gain = scale * norm.gain.at(0, column++);
  return gains;
}

SourceModel::SourceModel(const std::filesystem::path& model)
    : checkpoint_(open_safetensors(model)),
      tensors_(std::static_pointer_cast<const StoredTensors>(checkpoint_.spec.storage)),
      plan_(make_plan(checkpoint_.spec)) {
  const std::span<const Stage> stages = plan_.layers();
  std::span<const Stage> layer_input;
  for (auto stage = stages.begin(), first = stage; stage != stages.end(); ++stage) {
    const auto* linear = std::get_if<Linear>(&*stage);
    if (linear == nullptr) continue;
    if (std::ranges::any_of(linear->parts, [](auto& part) { return !part.weight.floats(); })) {
      fail<ModelError>(model.string(), " is quantised already; give the model it was made from");
    }
    if (linear->epilogue != Epilogue::kAddResidual) continue;
    if (std::holds_alternative<Embed>(*first)) {
      layer_input = {first, stage + 1};
    } else {
      add_sublayer({first, stage + 1}, layer_input);
    }
    first = stage + 1;
  }
}

void SourceModel::add_sublayer(std::span<const Stage> stages, std::span<const Stage> layer_input) {
  SublayerSpec spec{stages};
  const Linear& opening = spec.first_stage();
  spec.first = describe(opening, views_of(opening.prologue));
  spec.last = describe(spec.last_stage(), gated_views(opening));
  if (opening.aux) spec.layer_input = layer_input;
  if (opening.epilogue == Epilogue::kAppendToCache && !opening.writes_cache()) {
    const auto writer = std::ranges::find_if(sublayers_, [&](const SublayerSpec& other) {
      const Linear& stage = other.first_stage();
      return stage.writes_cache() && stage.cache_write.cache == opening.cache_write.cache;
    });
    spec.cache_of = writer - sublayers_.begin();
  }
  sublayers_.push_back(std::move(spec));
}

std::vector<NamedTensor> SourceModel::other_tensors() const {
  return tensors_holding(other_views(plan_));
}

void SourceModel::embed(const Embed& stage, std::span<const int32_t> tokens, float* rows,
                        size_t stride) const {
  const Dimensions& size = plan_.dimensions;
  if (std::ssize(tokens) > size.max_positions) {
    fail<std::invalid_argument>("a sequence is longer than the model's context");
  }
  for (int position = 0; position < std::ssize(tokens); ++position) {
    const int32_t token = tokens[position];
    if (token < 0 || token >= size.vocab_size) {
      fail<ModelError>("the tokenizer gave the id ", token, ", but the model has ", size.vocab_size,
                       " tokens; use the tokenizer.json that came with these weights");
    }
    float* row = &rows[position * stride];
    stage.tokens.slice_rows(token, 1).read_floats(row);
    for (int column = 0; column < stage.tokens.columns(); ++column) {
      row[column] =
          stage.scale * row[column] + (stage.positions ? stage.positions.at(position, column) : 0);
    }
  }
}

NamedTensor SourceModel::tensor_holding(const TensorView& part) const {
  if (const auto* derived = tensors_->derivation_of(part)) {
    NamedTensor stored = tensor_holding(derived->stored);
    stored.offset = derived->offset;
    return stored;
  }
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
  std::vector<TensorView> weights, kept;
  for (const Projection& part : stage.parts)
    (part.quantizable ? weights : kept).push_back(part.weight.floats());
  return {tensors_holding(weights), tensors_holding(kept), tensors_holding(producers)};
}

}  // namespace warpfuse::calibration
