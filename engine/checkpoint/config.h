// Checked readers for the values that config.json has in many families.
#pragma once

#include <string_view>
#include <vector>

#include "core/json.h"
#include "model/spec.h"

namespace warpfuse {

// The settings of a text model. A multimodal checkpoint nests them in "text_config".
class ModelConfig {
 public:
  ModelConfig(const Json& file, bool multimodal);

  // `defaults` is a JSON object with what transformers assumes where the file is silent. Those
  // that were added earlier outrank it.
  ModelConfig with_defaults(std::string_view defaults) const;

  Json operator[](std::string_view key) const;
  bool states(std::string_view key) const { return static_cast<bool>(text_[key]); }
  // Either level of a multimodal checkpoint may say so.
  bool ties_embeddings() const;

 private:
  Json file_;
  Json text_;
  std::vector<Json> defaults_;
};

// Far above any real width or vocabulary, and low enough that 128 times it fits an int.
inline constexpr int kMaxSize = 1 << 23;
// Likewise for a count of heads, which is multiplied by their size.
inline constexpr int kMaxHeads = 1 << 16;

// From 1 to `highest`.
int read_size(const Json& value, int highest = kMaxSize);

// A count of positions, which may be any positive int.
int read_length(const Json& value);

// Above zero, and within a float's range.
double read_positive(const Json& value);
double read_positive(const Json& value, double fallback);

// A positive number that follows from `cause`, which is refused if a float cannot hold it.
float derive_positive(double value, const Json& cause);

Activation read_activation(const Json& name, Activation fallback);

// `head_size` is what `cause` states, or what follows from it.
void check_head_size(int head_size, const Json& cause);

// Without `kv_heads` each head has its own, and without `head_size` the heads share out the width.
HeadShape read_heads(const Json& heads, const Json& kv_heads, const Json& head_size, int width);

// Whether each layer has full attention, by "layer_types". Without that list every `interval`-th
// has.
std::vector<bool> read_full_layers(const ModelConfig& config, int layers, int interval);

// Gives "sliding_window" to each layer that "layer_types" marks, or without that list to the layers
// from `first_sliding_layer` on.
void apply_sliding_window(std::vector<LayerSpec>& layers, const ModelConfig& config,
                          int first_sliding_layer);

// Gives "sliding_window", if there is one, to every layer.
void apply_window_to_all(std::vector<LayerSpec>& layers, const ModelConfig& config);

}  // namespace warpfuse
