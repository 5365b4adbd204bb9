#include "checkpoint/config.h"

#include <limits>
#include <string>

namespace warpfuse {
namespace {

bool fits_float(double number) {
  return number >= std::numeric_limits<float>::min() && number <= std::numeric_limits<float>::max();
}

}  // namespace

ModelConfig::ModelConfig(const Json& file, bool multimodal)
    : file_(file), text_(multimodal && file["text_config"] ? file["text_config"] : file) {}

ModelConfig ModelConfig::with_defaults(std::string_view defaults) const {
  ModelConfig config = *this;
  config.defaults_.push_back(Json::parse(defaults, "the defaults of " + file_.source()));
  return config;
}

Json ModelConfig::operator[](std::string_view key) const {
  for (const Json& defaults : defaults_) {
    if (!states(key) && defaults[key]) return defaults[key];
  }
  return text_[key];
}

bool ModelConfig::ties_embeddings() const {
  constexpr std::string_view kKey = "tie_word_embeddings";
  return file_[kKey].value_or(false) || (*this)[kKey].value_or(false);
}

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
  if (!fits_float(number)) value.reject("but must be finite and above 0; correct the file");
  return number;
}

double read_positive(const Json& value, double fallback) {
  return value ? read_positive(value) : fallback;
}

float derive_positive(double value, const Json& cause) {
  if (!fits_float(value)) cause.reject("which gives a factor out of range; correct the file");
  return static_cast<float>(value);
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

HeadShape read_heads(const Json& heads, const Json& kv_heads, const Json& head_size, int width) {
  HeadShape shape{.heads = read_size(heads, kMaxHeads)};
  shape.kv_heads = kv_heads ? read_size(kv_heads) : shape.heads;
  if (shape.heads % shape.kv_heads != 0) {
    kv_heads.reject("but must divide the ", shape.heads, " attention heads; correct the file");
  }
  shape.head_size = head_size.value_or(width / shape.heads);
  check_head_size(shape.head_size, head_size ? head_size : heads);
  return shape;
}

std::vector<bool> read_full_layers(const ModelConfig& config, int layers, int interval) {
  const Json list = config["layer_types"];
  const std::vector<Json> types = list.items();
  if (list && std::ssize(types) != layers) {
    list.reject("but must have an entry for each of the ", layers, " layers; correct the file");
  }
  std::vector<bool> full(layers);
  for (int index = 0; index < layers; ++index) {
    full[index] =
        list ? types[index].as<std::string>() == "full_attention" : (index + 1) % interval == 0;
  }
  return full;
}

void apply_sliding_window(std::vector<LayerSpec>& layers, const ModelConfig& config,
                          int first_sliding_layer) {
  constexpr int kWindowIfOmitted = 4096;  // a null, unlike a missing key, turns the window off
  const Json stated = config["sliding_window"];
  int window = stated.exists() ? 0 : kWindowIfOmitted;
  if (stated) window = read_length(stated);

  const int count = static_cast<int>(layers.size());
  const std::vector<bool> full = read_full_layers(config, count, /*interval=*/1);
  for (int index = 0; index < count; ++index) {
    const bool slides = config["layer_types"] ? !full[index] : index >= first_sliding_layer;
    if (slides) layers[index].window = window;
  }
}

void apply_window_to_all(std::vector<LayerSpec>& layers, const ModelConfig& config) {
  if (const Json window = config["sliding_window"]) {
    for (LayerSpec& layer : layers) layer.window = read_length(window);
  }
}

}  // namespace warpfuse
