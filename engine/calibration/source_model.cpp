#include "calibration/source_model.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <stdexcept>

#include "checkpoint/families/family.h"
#include "checkpoint/find_weights.h"
#include "checkpoint/quantized/quantized_tensors.h"
#include "core/error.h"

namespace warpfuse::calibration {
namespace {

// A Linear that reads the residual stream as it is has a gain that no file holds.
std::vector<TensorView> views_of(const Norm& norm) {
  if (norm.kind == NormKind::kGain) return {};
  return {norm.gain, norm.bias};
}

// Some views are empty, and some repeat.
std::vector<TensorView> other_views(const ModelSpec& spec, const Plan& plan) {
  std::vector<TensorView> views = {spec.token_embedding.floats(), spec.position_embedding,
                                   spec.head.weight.floats()};
  for (const Stage& stage : plan.stages) {
    const auto* linear = std::get_if<Linear>(&stage);
    if (linear == nullptr) continue;
    const auto add = [&](const Norm& norm) {
      std::ranges::copy(views_of(norm), std::back_inserter(views));
    };
    add(linear->prologue);
    add(linear->post_norm.norm);
    if (linear->experts) continue;
    for (const Projection& part : linear->parts) views.push_back(part.bias);
    add(linear->cache_write.query_norm);
    add(linear->cache_write.key_norm);
  }
  return views;
}

Checkpoint open_unquantized(const std::filesystem::path& model) {
  if (const auto file = find_gguf(model)) {
    fail<ModelError>(file->string(), " is a GGUF file, which runs as it is and cannot be ",
                     "quantised here; give the safetensors model that it was made from");
  }
  Checkpoint checkpoint = open_checkpoint(model);
  const std::filesystem::path folder = model_folder(model);
  if (!read_schemes(Json::read(folder / "config.json"), folder).empty()) {
    fail<ModelError>(model.string(), " is quantised already; give the model it was made from");
  }
  return checkpoint;
}

}  // namespace

std::vector<float> SublayerSpec::branch_gains() const {
  const auto& [norm, scale] = last_stage().post_norm;
  std::vector<float> gains(norm.gain.columns);
  for (int column = 0; float& gain : gains) gain = scale * norm.gain.at(0, column++);
  return gains;
}

SourceModel::SourceModel(const std::filesystem::path& model)
    : checkpoint_(open_unquantized(model)),
      tensors_(std::static_pointer_cast<const StoredTensors>(checkpoint_.spec.storage)),
      labels_(std::make_shared<RowLabels>(find_weights(model))),
      plan_(make_plan(checkpoint_.spec)) {
  const Json config = Json::read(model_folder(model) / "config.json");
  const ModelSpec labelled_spec = read_spec(find_family(config), config, labels_);
  const Plan labelled = make_plan(labelled_spec);

  const std::span<const Stage> stages = plan_.layers();
  std::span<const Stage> layer_input;
  size_t layer = 0;
  for (size_t first = 0, end = 1; end <= stages.size(); ++end) {
    const auto* last = std::get_if<Linear>(&stages[end - 1]);
    if (last == nullptr || last->epilogue != Epilogue::kAddResidual) continue;
    const std::span<const Stage> own = stages.subspan(first, end - first);
    if (std::holds_alternative<Embed>(own.front())) {
      layer_input = own;
    } else if (last->experts) {
      while (!labelled_spec.layers[layer].mixture) ++layer;
      add_mixture(checkpoint_.spec.layers[layer], labelled_spec.layers[layer], *last);
      ++layer;
    } else {
      add_sublayer(own, labelled.layers().subspan(first, own.size()), layer_input);
    }
    first = end;
  }
}

void SourceModel::add_sublayer(std::span<const Stage> stages, std::span<const Stage> labelled,
                               std::span<const Stage> layer_input) {
  const auto& labelled_opening = std::get<Linear>(labelled.front());
  SublayerSpec spec{stages, describe(labelled_opening),
                    describe(std::get<Linear>(labelled.back()))};
  const Linear& opening = spec.first_stage();
  spec.first.producers = tensors_holding(views_of(opening.prologue));
  if (opening.gated()) {
    spec.last.producers = tensors_holding({&opening.parts.back().bias, 1});
    spec.last.producers.push_back(matrix_holding(labelled_opening.parts.back()));
  }
  if (opening.aux) spec.layer_input = layer_input;
  if (opening.epilogue == Epilogue::kAppendToCache && !opening.writes_cache()) {
    const auto writer = std::ranges::find_if(sublayers_, [&](const auto& other) {
      const auto* dense = std::get_if<SublayerSpec>(&other);
      return dense != nullptr && dense->first_stage().writes_cache() &&
             dense->first_stage().cache_write.cache == opening.cache_write.cache;
    });
    spec.cache_of = writer - sublayers_.begin();
  }
  sublayers_.emplace_back(std::move(spec));
}

void SourceModel::add_mixture(const LayerSpec& layer, const LayerSpec& labelled,
                              const Linear& last) {
  if (!layer.mixture || !labelled.mixture) return;
  MixtureSpec spec{&*layer.mixture, layer.activation, layer.mlp_norm, last.post_norm};
  for (const Projection& part : {labelled.mixture->router, labelled.mixture->shared_gate}) {
    if (part.weight) spec.router.push_back(matrix_holding(part));
  }
  for (size_t index = 0; const Expert& expert : layer.mixture->experts) {
    spec.experts.push_back(describe(expert, labelled.mixture->experts[index++]));
  }
  if (layer.up.weight) {
    spec.shared =
        describe({layer.gate, layer.up, layer.down}, {labelled.gate, labelled.up, labelled.down});
  }
  sublayers_.emplace_back(std::move(spec));
}

std::vector<NamedTensor> SourceModel::other_tensors() const {
  std::vector<NamedTensor> tensors = tensors_holding(other_views(checkpoint_.spec, plan_));
  for (const auto& sublayer : sublayers_) {
    if (const auto* mixture = std::get_if<MixtureSpec>(&sublayer)) {
      tensors.insert(tensors.end(), mixture->router.begin(), mixture->router.end());
    }
  }
  return tensors;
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

NamedTensor SourceModel::tensor_of(const RowLabels::Stored& matrix) const {
  const auto& [name, weight] = matrix;
  return {name, {weight.rows(), weight.columns()}, weight, labels_.get()};
}

NamedTensor SourceModel::matrix_holding(const Projection& labelled) const {
  return tensor_of(*labels_->origin_of(labelled.weight).matrix);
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
  return {name, entry.shape, whole, tensors_.get()};
}

// Each is listed once, and views that are empty or constant are left out.
std::vector<NamedTensor> SourceModel::tensors_holding(std::span<const TensorView> parts) const {
  std::vector<NamedTensor> tensors;
  for (const TensorView& part : parts) {
    const auto* derived = tensors_->derivation_of(part);
    if (!part || (derived != nullptr && !derived->stored)) continue;
    NamedTensor tensor = tensor_holding(part);
    if (std::ranges::count(tensors, tensor.name, &NamedTensor::name) == 0) {
      tensors.push_back(std::move(tensor));
    }
  }
  return tensors;
}

// The parts that are not quantizable come last. One that repeats rows, as values do that are made
// from the keys, adds none to the stack.
LinearSpec SourceModel::describe(const Linear& labelled) const {
  LinearSpec spec;
  std::map<const RowLabels::Stored*, int> first_rows;
  int height = 0;
  for (const Projection& part : labelled.parts) {
    std::vector<int32_t>& rows = spec.rows_of_parts.emplace_back();
    for (int row = 0; row < part.weight.rows(); ++row) {
      const auto [stored, stored_row] = labels_->origin_of(part.weight, row);
      if (first_rows.try_emplace(stored, height).second) {
        (part.quantizable ? spec.matrices : spec.kept).push_back(tensor_of(*stored));
        height += stored->weight.rows();
      }
      rows.push_back(first_rows[stored] + stored_row);
    }
  }
  return spec;
}

ExpertSpec SourceModel::describe(const Expert& expert, const Expert& labelled) const {
  ExpertSpec spec;
  for (const auto member : {&Expert::gate, &Expert::up, &Expert::down}) {
    const auto& [weight, bias, quantizable] = expert.*member;
    spec.matrices.push_back({matrix_holding(labelled.*member).name,
                             {weight.rows(), weight.columns()},
                             weight,
                             tensors_.get()});
    if (!bias) continue;
    spec.biases.push_back({tensor_holding(bias).name, {bias.columns}, bias, tensors_.get()});
  }
  return spec;
}

}  // namespace warpfuse::calibration
