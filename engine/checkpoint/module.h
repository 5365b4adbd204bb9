// The tree of PyTorch modules that a checkpoint's tensor names spell out.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/tensor_source.h"
#include "model/spec.h"

namespace warpfuse {

// A place in the tree, such as root["layers"][3]["mlp"], read as one kind of layer or another.
class Module {
 public:
  struct Part {
    std::string_view name;
    int outputs;
  };

  explicit Module(TensorSource& source) : source_(&source) {}

  Module operator[](std::string_view child) const;
  Module operator[](int index) const { return (*this)[std::to_string(index)]; }

  bool exists() const { return source_->has_module(name_); }
  // Of a child that libraries name differently. Where none exists, the first.
  Module first_of(std::initializer_list<std::string_view> children) const;

  Matrix embedding(int rows, int width) const;
  TensorView position_embedding(int rows, int width) const;
  Projection linear(int inputs, int outputs, bool has_bias = false) const;
  // Children that share their inputs. Unless `fused` is empty, that one child stacks them all.
  std::vector<Projection> linears(const std::vector<Part>& parts, std::string_view fused,
                                  int inputs, bool has_bias) const;
  // GPT-2's linear layer, which stores its weight as [inputs, outputs] unless it is quantised.
  Projection conv1d(int inputs, int outputs) const;
  TensorView depthwise(int channels, int taps) const;  // a convolution without a bias
  Norm rms_norm(int width, float epsilon) const;
  Norm zero_centered_rms_norm(int width, float epsilon) const;  // its gain is 1 + its weight
  Norm rms_norm_without_gain(int width, float epsilon) const;
  Norm layer_norm(int width, float epsilon) const;
  // An attention module's scale for an FP8 cache, where `part` is "k" or "v". Of one for each head,
  // the largest.
  std::optional<float> cache_scale(std::string_view part) const;

  // Parameters of this module itself.
  TensorView vector(std::string_view name, int size) const;
  TensorView gain(std::string_view name, int size) const;
  float scalar(std::string_view name) const;
  TensorView matrix(std::string_view name, int rows, int columns) const;
  std::vector<Matrix> matrices(MatrixStack stack) const;

  // A copy that lives as long as the other tensors.
  TensorView scaled(const TensorView& vector, float factor) const;

 private:
  Module(TensorSource* source, std::string name) : source_(source), name_(std::move(name)) {}

  TensorSource* source_;
  std::string name_;  // empty at the root
};

// One part of a projection that stores several, such as query, key and value.
Projection slice_outputs(const Projection& fused, int first, int count);

// Those that are not empty are dense and have one shape.
bool same_contents(const TensorView& left, const TensorView& right);

// Sets spec.token_embedding and spec.head. Tied ones may be stored under either name or both.
void read_embedding_and_head(ModelSpec& spec, const Module& embedding, const Module& head,
                             bool tied);

}  // namespace warpfuse
