// Checked readers for the values that config.json has in many families.
#pragma once

#include <vector>

#include "core/json.h"
#include "model/spec.h"

namespace warpfuse {

// Far above any real width or vocabulary, and low enough that 128 times it fits an int.
inline constexpr int kMaxSize = 1 << 23;

// From 1 to `highest`.
int read_size(const Json& value, int highest = kMaxSize);

// A count of positions, which may be any positive int.
int read_length(const Json& value);

// Above zero, and within a float's range.
double read_positive(const Json& value);
double read_positive(const Json& value, double fallback);

Activation read_activation(const Json& name, Activation fallback);

// `head_size` is what `cause` states, or what follows from it.
void check_head_size(int head_size, const Json& cause);

// Gives "sliding_window" to each layer that "layer_types" marks, or without that list to the layers
// from `first_sliding_layer` on.
void apply_sliding_window(std::vector<LayerSpec>& layers, const Json& config,
                          int first_sliding_layer);

}  // namespace warpfuse
