#include "checkpoint/config.h"

#include <limits>
#include <string>
#include <utility>

namespace warpfuse {

int read_size(const Json& value, int highest) {
  const int size = value.as<int>();
  if (size < 1 || size > highest) {
    value.reject("but must be from 1 to ", highest, "; correct the file");
  }
  return size;
}

int read_length(const Json& value) { return read_size(value, std::numeric_limits<int>::max()); }

double read_positive(const Json& value) {
  const auto number = value.as<double>();
  const bool in_range =
      number >= std::numeric_limits<float>::min() && number <= std::numeric_limits<float>::max();
  if (!in_range) value.reject("but must be finite and above 0; correct the file");
  return number;
}

double read_positive(const Json& value, double fallback) {
  return value ? read_positive(value) : fallback;
}

Activation read_activation(const Json& name, Activation fallback) {
  if (!name) return fallback;
  const auto text = name.as<std::string>();
  if (text == "silu" || text == "swish") return Activation::kSilu;
  if (text == "gelu" || text == "gelu_python") return Activation::kGeluErf;
  if (text == "gelu_new" || text == "gelu_fast" || text == "gelu_accurate" ||
      text == "gelu_pytorch_tanh" || text == "gelu_python_tanh") {
    return Activation::kGeluTanh;
  }
  name.reject("which is not supported; use a model with SiLU or GELU");
}

void check_head_size(int head_size, const Json& cause) {
  if (head_size < 2 || head_size > kMaxHeadSize || head_size % 2 != 0) {
    cause.reject("which gives heads of size ", head_size,
                 "; use a model whose head size is even and at most ", kMaxHeadSize);
  }
}

void apply_sliding_window(std::vector<LayerSpec>& layers, const Json& config,
                          int first_sliding_layer) {
  constexpr int kWindowIfOmitted = 4096;  // a null, unlike a missing key, turns the window off
  const Json stated = config["sliding_window"];
  int window = stated.exists() ? 0 : kWindowIfOmitted;
  if (stated) window = read_length(stated);

  const Json type_list = config["layer_types"];
  const std::vector<Json> types = type_list.items();
  if (type_list && types.size() != layers.size()) {
    type_list.reject("but must have an entry for each of the ", layers.size(),
                     " layers; correct the file");
  }
  for (size_t index = 0; index < layers.size(); ++index) {
    const bool slides = type_list ? types[index].as<std::string>() == "sliding_attention"
                                  : std::cmp_greater_equal(index, first_sliding_layer);
    if (slides) layers[index].window = window;
  }
}

}  // namespace warpfuse
