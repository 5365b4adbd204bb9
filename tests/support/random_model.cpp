#include "support/random_model.h"

#include <cmath>
#include <cstring>
#include <deque>
#include <memory>

#include "core/math.h"
#include "support/random_codes.h"

namespace warpfuse::test {
namespace {

using Storage = std::deque<std::vector<std::byte>>;

// As in real models, the weights of such inputs are small.
void make_outliers(const Norm& norm, std::initializer_list<Projection> readers) {
  for (int column = 3; column < norm.gain.columns; column += 293) {
    set_element(norm.gain, 0, column, 128);
    for (const Projection& reader : readers) {
      const TensorView& weights = reader.weight.floats();
      for (int row = 0; row < weights.rows; ++row) {
        set_element(weights, row, column, weights.at(row, column) / 16);
      }
    }
  }
}

class Builder {
 public:
  explicit Builder(const Recipe& recipe) : recipe_(recipe), state_(mix_bits(recipe.seed)) {}

  TensorView zeros(DType dtype, int64_t rows, int64_t columns) {
    const std::vector<std::byte>& bytes =
        storage_->emplace_back(1 + rows * columns * size_of(dtype));
    return {dtype, bytes.data() + 1, rows, columns, columns};
  }

  // Uniform over multiples of a power of two, at most 255 of them to either side of 0.
  TensorView random(int rows, int columns, double deviation, double mean = 0) {
    const double reach = std::sqrt(3) * deviation;
    const auto step = static_cast<float>(std::exp2(std::ceil(std::log2((mean + reach) / 255))));
    const auto lowest = static_cast<int64_t>((mean - reach) / step);
    const uint64_t choices = static_cast<int64_t>((mean + reach) / step) - lowest + 1;
    const TensorView tensor = zeros(recipe_.stored, rows, columns);
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; ++column) {
        const int64_t steps =
            lowest + static_cast<int64_t>((mix_bits(state_++) >> 32) * choices >> 32);
        set_element(tensor, row, column, static_cast<float>(steps) * step);
      }
    }
    return tensor;
  }

  Norm norm(NormKind kind, int size) {
    order_seed_ = mix_bits(state_);
    // The epsilon is large so that leaving it out shows.
    Norm result{kind, 0.01F, random(1, size, 0.2, 1)};
    if (kind == NormKind::kLayer) result.bias = random(1, size, 0.2);
    return result;
  }

  Matrix matrix(int outputs, int inputs, const Coding& coding, bool transposed) {
    if (coding.format.quantized()) {
      StoredCodes::Header header{outputs, inputs, coding.format, {}, coding.declared_inputs};
      if (coding.order != 0) header.input_order = random_order(inputs, order_seed_ + coding.order);
      return random_codes(header, state_++);
    }
    const double deviation = 1 / std::sqrt(inputs);
    return transposed ? random(inputs, outputs, deviation).transposed()
                      : random(outputs, inputs, deviation);
  }

  Projection projection(int outputs, int inputs, bool biased) {
    const std::vector<Coding>& codings = recipe_.codings;
    const Coding coding = codings.empty() ? Coding{} : codings[projections_++ % codings.size()];
    return {matrix(outputs, inputs, coding, recipe_.transposed),
            biased ? random(1, outputs, 0.3) : TensorView{}};
  }

  Sizes sizes_of_layer(int index) const {
    Sizes size = recipe_.sizes;
    if (recipe_.layer_sizes.empty()) return size;
    const auto [shape, mlp_size] = recipe_.layer_sizes[index % recipe_.layer_sizes.size()];
    size.heads = shape.heads, size.kv_heads = shape.kv_heads, size.head_size = shape.head_size;
    size.mlp_size = mlp_size;
    return size;
  }

  int ropes() const {
    return recipe_.layer_sizes.empty() ? recipe_.ropes
                                       : static_cast<int>(recipe_.layer_sizes.size());
  }

  LayerSpec layer(int index) {
    const Sizes size = sizes_of_layer(index);
    const int query_width = size.heads * size.head_size;
    const int key_width = size.kv_heads * size.head_size;
    LayerSpec layer{.heads = {size.heads, size.kv_heads, size.head_size}};
    layer.attention_norm = norm(recipe_.norm, size.hidden_size);
    layer.query = projection(query_width, size.hidden_size, recipe_.qkv_biases);
    layer.key = projection(key_width, size.hidden_size, recipe_.qkv_biases);
    layer.value = projection(key_width, size.hidden_size, recipe_.qkv_biases);
    layer.output = projection(size.hidden_size, query_width, recipe_.other_biases);
    if (recipe_.head_norms) {
      layer.query_norm = norm(NormKind::kRms, size.head_size);
      layer.key_norm = norm(NormKind::kRms, size.head_size);
    }
    if (recipe_.ropes > 0) layer.rope = index % ropes();
    // Sharper than usual, so that single keys matter in a long context.
    layer.attention_scale =
        static_cast<float>((1.75 - 0.25 * (index % 2)) / std::sqrt(size.head_size));
    if (!recipe_.windows.empty()) layer.window = recipe_.windows[index % recipe_.windows.size()];
    layer.mlp_norm = norm(recipe_.norm, size.hidden_size);
    if (recipe_.gated) {
      layer.gate = projection(size.mlp_size, size.hidden_size, recipe_.other_biases);
    }
    layer.up = projection(size.mlp_size, size.hidden_size, recipe_.other_biases);
    layer.down = projection(size.hidden_size, size.mlp_size, recipe_.other_biases);
    layer.activation = recipe_.activation;
    if (recipe_.outlier_inputs) {
      make_outliers(layer.attention_norm, {layer.query, layer.key, layer.value});
      make_outliers(layer.mlp_norm, {layer.gate, layer.up});
    }
    return layer;
  }

  // All but the head.
  ModelSpec body() {
    const Sizes& size = recipe_.sizes;
    ModelSpec spec{.dimensions = {size.vocab_size, size.hidden_size, size.max_positions},
                   .stored_dtype = recipe_.stored,
                   .storage = storage_};
    const double deviation = recipe_.tied ? 1 / std::sqrt(size.hidden_size) : 1;
    spec.token_embedding = random(size.vocab_size, size.hidden_size, deviation);
    if (recipe_.ropes == 0) {
      spec.position_embedding = random(size.max_positions, size.hidden_size, deviation);
    }
    for (int index = 0; index < ropes(); ++index) spec.ropes.push_back(rope(index));
    for (int index = 0; index < size.layers; ++index) spec.layers.push_back(layer(index));
    spec.final_norm = norm(recipe_.norm, size.hidden_size);
    for (int column = 0; recipe_.outlier_gains && column < size.hidden_size; column += 100) {
      set_element(spec.final_norm.gain, 0, column, 4);
    }
    return spec;
  }

 private:
  Rope rope(int index) const {
    const int pairs = sizes_of_layer(index).head_size / 2;
    Rope result{.magnitude = 1 + 0.1F * static_cast<float>(index)};
    for (int pair = 0; pair < pairs; ++pair) {
      result.inverse_frequencies.push_back(
          static_cast<float>(std::pow(1e4 * (1 + 9 * index), -1.0 * pair / pairs)));
    }
    return result;
  }

  const Recipe& recipe_;
  uint64_t state_;
  uint64_t order_seed_ = 0;  // changes at each norm, so that Linears of one width differ
  size_t projections_ = 0;
  std::shared_ptr<Storage> storage_ = std::make_shared<Storage>();
};

}  // namespace

Recipe gpt2_like(const Sizes& sizes) {
  return {.sizes = sizes,
          .norm = NormKind::kLayer,
          .activation = Activation::kGeluTanh,
          .gated = false,
          .ropes = 0,
          .qkv_biases = true,
          .other_biases = true,
          .tied = true,
          .transposed = true};
}

Recipe llama_like(const Sizes& sizes) { return {.sizes = sizes, .stored = DType::kBF16}; }

Recipe qwen2_like(const Sizes& sizes, const std::vector<int>& windows) {
  return {.sizes = sizes, .stored = DType::kF16, .qkv_biases = true, .windows = windows};
}

Recipe qwen3_like(const Sizes& sizes) {
  return {.sizes = sizes, .stored = DType::kBF16, .head_norms = true, .tied = true};
}

ModelSpec random_model(const Recipe& recipe) {
  const Sizes& size = recipe.sizes;
  Builder builder(recipe);
  ModelSpec spec = builder.body();
  spec.head.weight = recipe.tied ? spec.token_embedding
                                 : builder.matrix(size.vocab_size, size.hidden_size,
                                                  recipe.head_coding, /*transposed=*/false);
  return spec;
}

ModelSpec model_with_logits(std::span<const float> logits) {
  Recipe recipe;
  Sizes& size = recipe.sizes;
  size.hidden_size = size.mlp_size = size.head_size;
  size.vocab_size = size.heads = size.layers = 1;
  Builder builder(recipe);
  ModelSpec spec = builder.body();

  const auto vocab_size = static_cast<int>(logits.size());
  spec.dimensions.vocab_size = vocab_size;
  spec.token_embedding = builder.zeros(DType::kBF16, vocab_size, size.hidden_size);
  spec.head = {spec.token_embedding, builder.zeros(DType::kF32, 1, vocab_size)};
  for (int token = 0; token < vocab_size; ++token) {
    set_element(spec.head.bias, 0, token, logits[token]);
  }
  return spec;
}

void set_element(const TensorView& tensor, int64_t row, int64_t column, float value) {
  auto* element = const_cast<std::byte*>(tensor.address(row, column));
  if (tensor.dtype == DType::kF32) {
    std::memcpy(element, &value, sizeof value);
  } else {
    const uint16_t bits = tensor.dtype == DType::kF16 ? float_to_f16(value) : float_to_bf16(value);
    std::memcpy(element, &bits, sizeof bits);
  }
}

std::vector<int32_t> random_tokens(int count, int vocab_size, uint64_t seed) {
  std::vector<int32_t> tokens(count);
  uint64_t state = mix_bits(seed);
  for (int32_t& token : tokens) token = static_cast<int32_t>(mix_bits(state++) % vocab_size);
  return tokens;
}

}  // namespace warpfuse::test
