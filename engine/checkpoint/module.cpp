#include "checkpoint/module.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/error.h"

namespace warpfuse {

bool same_contents(const TensorView& left, const TensorView& right) {
  return left && right && left.dtype == right.dtype &&
         std::memcmp(left.data, right.data, left.rows * left.columns * size_of(left.dtype)) == 0;
}

Module Module::operator[](std::string_view child) const {
  return {source_, (name_.empty() ? name_ : name_ + '.') + std::string(child)};
}

Module Module::first_of(std::initializer_list<std::string_view> children) const {
  for (const std::string_view child : children) {
    if ((*this)[child].exists()) return (*this)[child];
  }
  return (*this)[*children.begin()];
}

Matrix Module::embedding(int rows, int width) const {
  return source_->embedding(name_, rows, width);
}

TensorView Module::position_embedding(int rows, int width) const {
  return source_->matrix(name_ + ".weight", rows, width);
}

Projection Module::linear(int inputs, int outputs, bool has_bias) const {
  const Matrix codes = source_->codes(name_, outputs, inputs);
  const Matrix stored = codes ? codes : source_->matrix(name_ + ".weight", outputs, inputs);
  return {.weight = source_->adapted(name_, stored),
          .bias = has_bias ? source_->bias(name_ + ".bias", outputs) : TensorView{}};
}

std::vector<Projection> Module::linears(const std::vector<Part>& parts, std::string_view fused,
                                        int inputs, bool has_bias) const {
  std::vector<Projection> projections;
  if (fused.empty()) {
    for (const auto& [name, outputs] : parts) {
      projections.push_back((*this)[name].linear(inputs, outputs, has_bias));
    }
    return projections;
  }
  int all_outputs = 0;
  for (const Part& part : parts) all_outputs += part.outputs;
  const Projection stack = (*this)[fused].linear(inputs, all_outputs, has_bias);
  int first = 0;
  for (const Part& part : parts) {
    projections.push_back(slice_outputs(stack, first, part.outputs));
    first += part.outputs;
  }
  return projections;
}

Projection Module::conv1d(int inputs, int outputs) const {
  const Matrix codes = source_->codes(name_, outputs, inputs);
  const Matrix stored =
      codes ? codes : source_->matrix(name_ + ".weight", inputs, outputs).transposed();
  return {.weight = source_->adapted(name_, stored),
          .bias = source_->bias(name_ + ".bias", outputs)};
}

TensorView Module::depthwise(int channels, int taps) const {
  return source_->taps(name_ + ".weight", channels, taps);
}

Norm Module::rms_norm(int width, float epsilon) const {
  return {
      .kind = NormKind::kRms, .epsilon = epsilon, .gain = source_->gain(name_ + ".weight", width)};
}

Norm Module::zero_centered_rms_norm(int width, float epsilon) const {
  const TensorView gain =
      source_->derive(vector("weight", width), width, /*offset=*/1, /*factor=*/1);
  return {.kind = NormKind::kRms, .epsilon = epsilon, .gain = gain};
}

Norm Module::rms_norm_without_gain(int width, float epsilon) const {
  const TensorView ones = source_->derive({}, width, /*offset=*/1, /*factor=*/0);
  return {.kind = NormKind::kRms, .epsilon = epsilon, .gain = ones};
}

Norm Module::layer_norm(int width, float epsilon) const {
  return {.kind = NormKind::kLayer,
          .epsilon = epsilon,
          .gain = source_->gain(name_ + ".weight", width),
          .bias = source_->bias(name_ + ".bias", width)};
}

// One that was never calibrated may hold anything, and counts as none unless it is usable.
std::optional<float> Module::cache_scale(std::string_view part) const {
  for (const std::string& name : {concat(part, "_scale"), concat(part, "_proj.", part, "_scale"),
                                  concat(part, "_proj.output_scale"), concat("kv_scale")}) {
    const TensorView scales = source_->optional_floats((*this)[name].name_);
    float largest = 0;
    for (int64_t i = 0; i < scales.columns; ++i) largest = std::max(largest, scales.at(0, i));
    if (std::isnormal(largest)) return largest;
  }
  return std::nullopt;
}

TensorView Module::vector(std::string_view name, int size) const {
  return source_->bias((*this)[name].name_, size);
}

TensorView Module::gain(std::string_view name, int size) const {
  return source_->gain((*this)[name].name_, size);
}

float Module::scalar(std::string_view name) const { return gain(name, 1).at(0, 0); }

TensorView Module::matrix(std::string_view name, int rows, int columns) const {
  return source_->matrix((*this)[name].name_, rows, columns);
}

std::vector<Matrix> Module::matrices(MatrixStack stack) const {
  stack.name = (*this)[stack.name].name_;
  return source_->matrices(stack);
}

TensorView Module::scaled(const TensorView& vector, float factor) const {
  return source_->derive(vector, vector.columns, /*offset=*/0, factor);
}

Projection slice_outputs(const Projection& fused, int first, int count) {
  return {.weight = fused.weight.slice_rows(first, count),
          .bias = fused.bias ? fused.bias.slice_columns(first, count) : TensorView{},
          .quantizable = fused.quantizable};
}

void read_embedding_and_head(ModelSpec& spec, const Module& embedding, const Module& head,
                             bool tied) {
  const int rows = spec.dimensions.vocab_size;
  const int width = spec.dimensions.hidden_size;
  const Module& table = tied && head.exists() && !embedding.exists() ? head : embedding;
  spec.token_embedding = table.embedding(rows, width);
  spec.head = tied && !head.exists() ? Projection{spec.token_embedding} : head.linear(width, rows);
  // As in transformers, a stored head that differs from the embedding outranks the config.
  if (tied && embedding.exists() && head.exists() &&
      same_contents(spec.token_embedding.floats(), spec.head.weight.floats())) {
    spec.head.weight = spec.token_embedding;
  }
}

}  // namespace warpfuse
