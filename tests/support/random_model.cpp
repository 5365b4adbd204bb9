#include "support/random_model.h"

#include <algorithm>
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

Coding in_turn(const std::vector<Coding>& codings, size_t& taken) {
  return codings.empty() ? Coding{} : codings[taken++ % codings.size()];
}

// The columns of the residual stream that MixtureRecipe describes.
std::vector<int> class_columns(int hidden_size) {
  std::vector<int> columns;
  for (int column = 2; column < hidden_size; column += 5) columns.push_back(column);
  return columns;
}

// Another matrix's codes, but with the level 0 throughout some rows.
class PartlyZero final : public StoredCodes {
 public:
  PartlyZero(const Matrix& source, std::vector<int> rows)
      : StoredCodes({source.rows(),
                     source.columns(),
                     source.format(),
                     {source.input_order().begin(), source.input_order().end()},
                     source.declared_inputs()}),
        source_(source),
        rows_(std::move(rows)) {}

  void read(int first_row, int count, CodedRows to) const override {
    source_.slice_rows(first_row, count).read_codes(to);
    const WeightFormat format = header().format;
    const int columns = header().columns;
    const int zero = format.per_channel && format.type == QuantType::kInt8 ? kMiddleCode : 0;
    for (int row = 0; row < count; ++row) {
      if (!std::ranges::binary_search(rows_, first_row + row)) continue;
      const auto [codes, scales, subscales] = to.from(row, format, columns);
      std::fill_n(codes, columns, zero);
      std::fill_n(scales, format.groups(columns), GroupScale::of(1, zero));
      std::fill_n(subscales, format.subscales(columns), 0);
    }
  }

 private:
  Matrix source_;
  std::vector<int> rows_;
};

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

  Norm rms_norm(int size) { return norm(NormKind::kRms, size); }

  // A branch is then about as large as without one. Larger ones would amplify any rounding.
  Norm post_norm() {
    return {NormKind::kRms, 0.01F, random(1, recipe_.sizes.hidden_size, 0.1, 0.4)};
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

  Projection projection(int outputs, int inputs, bool biased, const Coding& coding) {
    return {matrix(outputs, inputs, coding, recipe_.transposed),
            biased ? random(1, outputs, 0.3) : TensorView{}};
  }

  Projection projection(int outputs, int inputs, bool biased) {
    return projection(outputs, inputs, biased, in_turn(recipe_.codings, projections_));
  }

  // Keeps a branch from adding to the columns that mark the classes of tokens.
  void spare_classes(Projection& branch) const {
    if (recipe_.mixture.experts == 0 || !branch.weight) return;
    const std::vector<int> rows = class_columns(recipe_.sizes.hidden_size);
    const TensorView weights = branch.weight.floats();
    if (!weights) branch.weight = Matrix(std::make_shared<PartlyZero>(branch.weight, rows));
    for (const int row : rows) {
      for (int column = 0; column < weights.columns; ++column) set_element(weights, row, column, 0);
      if (branch.bias) set_element(branch.bias, 0, row, 0);
    }
  }

  void mark_classes(const TensorView& embedding) const {
    const std::vector<int> columns = class_columns(recipe_.sizes.hidden_size);
    const float mark = std::exp2(std::round(std::log2(4 / recipe_.embedding_scale)));
    for (int token = 0; token < embedding.rows; ++token) {
      for (const int column : columns) set_element(embedding, token, column, 0);
      set_element(embedding, token, columns[token % columns.size()], mark);
    }
  }

  // The others keep a share of the softmax, so that it matters whether that is renormalised.
  Projection router() {
    const MixtureRecipe& mixture = recipe_.mixture;
    const int hidden_size = recipe_.sizes.hidden_size;
    const TensorView weights = random(mixture.experts, hidden_size, 0.03 / std::sqrt(hidden_size));
    for (const int column : class_columns(hidden_size)) {
      int rank = 0;
      for (const int expert : random_order(mixture.experts, state_++)) {
        const float spread = static_cast<float>(mix_bits(state_++) % 32) / 64;
        set_element(weights, expert, column,
                    rank++ < mixture.chosen ? 0.25F + spread : -0.25F - spread);
      }
    }
    return {weights, recipe_.other_biases ? random(1, mixture.experts, 0.03) : TensorView{},
            /*quantizable=*/false};
  }

  Mixture mixture() {
    const MixtureRecipe& recipe = recipe_.mixture;
    const int hidden_size = recipe_.sizes.hidden_size;
    Mixture result{.rule = {recipe.experts, recipe.chosen, recipe.renormalizes},
                   .router_norm = rms_norm(hidden_size),
                   .router = router(),
                   .swiglu_limit = recipe.swiglu_limit};
    result.norm = recipe.branch_norms ? rms_norm(hidden_size) : result.router_norm;
    size_t parts = 0;
    const auto part = [&](int outputs, int inputs) {
      return projection(outputs, inputs, recipe_.other_biases, in_turn(recipe.codings, parts));
    };
    while (std::ssize(result.experts) < recipe.experts) {
      result.experts.push_back({part(recipe.width, hidden_size), part(recipe.width, hidden_size),
                                part(hidden_size, recipe.width)});
      spare_classes(result.experts.back().down);
    }
    if (recipe.shared_gate) {
      result.shared_gate = {
          matrix(1, hidden_size, {}, /*transposed=*/false), {}, /*quantizable=*/false};
    }
    if (recipe.branch_norms) {
      result.rule.scales = random(1, recipe.experts, 0.3, 1);
      result.routed_norm = rms_norm(hidden_size);
      result.shared_norm = rms_norm(hidden_size);
    }
    return result;
  }

  void add_mlp(int mlp_size, LayerSpec& layer) {
    const int hidden_size = recipe_.sizes.hidden_size;
    layer.mlp_norm = norm(recipe_.norm, hidden_size);
    if (recipe_.gated) layer.gate = projection(mlp_size, hidden_size, recipe_.other_biases);
    layer.up = projection(mlp_size, hidden_size, recipe_.other_biases);
    layer.down = projection(hidden_size, mlp_size, recipe_.other_biases);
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

  void add_attention(int index, LayerSpec& layer) {
    const Sizes size = sizes_of_layer(index);
    const int query_width = size.heads * size.head_size;
    const int key_width = size.kv_heads * size.head_size;
    layer.heads = {size.heads, size.kv_heads, size.head_size, recipe_.output_gates};
    layer.window = window_of(index);
    for (int earlier = 0; index >= cached_layers() && earlier < cached_layers(); ++earlier) {
      if (window_of(earlier) == layer.window) layer.cache_of = earlier;
    }
    layer.query =
        projection(layer.heads.first_key() * size.head_size, size.hidden_size, recipe_.qkv_biases);
    if (!layer.cache_of) {
      layer.key = projection(key_width, size.hidden_size, recipe_.qkv_biases);
      layer.value = projection(key_width, size.hidden_size, recipe_.qkv_biases);
    }
    layer.output = projection(size.hidden_size, query_width, recipe_.other_biases);
    if (recipe_.head_norms) layer.query_norm = rms_norm(size.head_size);
    if (recipe_.head_norms && !layer.cache_of) layer.key_norm = rms_norm(size.head_size);
    if (recipe_.value_norms && !layer.cache_of) layer.value_norm = rms_norm(size.head_size);
    if (recipe_.sinks) layer.sinks = random(1, size.heads, 2, 3);
    if (recipe_.ropes > 0) layer.rope = index % ropes();
    // Sharper than usual, so that single keys matter in a long context.
    layer.attention_scale =
        static_cast<float>((1.75 - 0.25 * (index % 2)) / std::sqrt(size.head_size));
  }

  void add_recurrence(LayerSpec& layer) {
    const DeltaShape shape = recipe_.delta;
    const int hidden_size = recipe_.sizes.hidden_size;
    auto& [rule, channels, z, b, a] = layer.linear_attention.emplace();
    channels = projection(shape.channels(), hidden_size, /*biased=*/false);
    z = projection(shape.outputs(), hidden_size, /*biased=*/false);
    for (Projection* part : {&b, &a}) {
      *part = projection(shape.value_heads, hidden_size, /*biased=*/false);
      part->quantizable = false;
    }
    layer.output = projection(hidden_size, shape.outputs(), recipe_.other_biases);
    rule = {.shape = shape,
            .convolution = random(shape.channels(), kConvolutionTaps, 0.5),
            .a_log = zeros(recipe_.stored, 1, shape.value_heads),
            .dt_bias = random(1, shape.value_heads, 0.5),
            .norm = rms_norm(shape.value_size)};
    // Some heads remember hundreds of rows. Others forget so fast that the decay of a whole chunk
    // is below the range of FP32.
    constexpr float kRateLogs[] = {-6, -3, 1.5F, -4.5F, -1};
    for (int head = 0; head < shape.value_heads; ++head)
      set_element(rule.a_log, 0, head, kRateLogs[delta_heads_++ % std::size(kRateLogs)]);
    rule.norm.epsilon /= static_cast<float>(shape.key_size);  // as the squares of Sᵀq are
  }

  LayerInput input(int index) {
    const Sizes& size = recipe_.sizes;
    const int width = recipe_.input_size;
    if (!input_tables_) input_tables_ = random(size.vocab_size, size.layers * width, 0.25);
    return {.embedding = input_tables_.slice_columns(int64_t{index} * width, width),
            .embedding_scale = 3,
            .projection = projection(width, size.hidden_size, /*biased=*/false),
            .norm = rms_norm(width),
            .gate = projection(width, size.hidden_size, /*biased=*/false),
            .output = projection(size.hidden_size, width, /*biased=*/false),
            .output_norm = post_norm()};
  }

  LayerSpec layer(int index) {
    const Sizes size = sizes_of_layer(index);
    LayerSpec layer{.attention_norm = norm(recipe_.norm, size.hidden_size)};
    if (recipe_.delta.value_heads > 0 && (index + 1) % recipe_.attention_period != 0) {
      add_recurrence(layer);
    } else {
      add_attention(index, layer);
    }
    if (recipe_.mixture.experts > 0 && index >= recipe_.mixture.dense_layers)
      layer.mixture = mixture();
    if (!layer.mixture || recipe_.mixture.shared) add_mlp(size.mlp_size, layer);
    if (layer.mixture && recipe_.mixture.shared_gate) layer.mlp_norm = layer.mixture->norm;
    for (Projection* branch : {&layer.output, &layer.down}) spare_classes(*branch);
    layer.activation = recipe_.activation;
    if (recipe_.post_norms) {
      layer.attention_post_norm = post_norm();
      layer.mlp_post_norm = post_norm();
    }
    if (recipe_.residual_scales) layer.residual_scale = index % 2 == 0 ? 0.875F : 1.125F;
    if (recipe_.input_size > 0) layer.input = input(index);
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
                   .storage = storage_,
                   .embedding_scale = recipe_.embedding_scale,
                   .logit_cap = recipe_.logit_cap};
    const double deviation = recipe_.tied ? 1 / std::sqrt(size.hidden_size) : 1;
    spec.token_embedding = recipe_.embedding_coding.format.quantized()
                               ? matrix(size.vocab_size, size.hidden_size, recipe_.embedding_coding,
                                        /*transposed=*/false)
                               : random(size.vocab_size, size.hidden_size, deviation);
    if (recipe_.mixture.experts > 0) mark_classes(spec.token_embedding.floats());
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
  int cached_layers() const { return recipe_.sizes.layers - recipe_.shared_layers; }

  int window_of(int index) const {
    return recipe_.windows.empty() ? 0 : recipe_.windows[index % recipe_.windows.size()];
  }

  Rope rope(int index) const {
    const std::vector<Rotary>& rotaries = recipe_.rotaries;
    const Rotary rotary = rotaries.empty() ? Rotary{} : rotaries[index % rotaries.size()];
    Rope result{.magnitude = 1 + 0.1F * static_cast<float>(index), .span = rotary.span};
    if (recipe_.query_period > 0)
      result.query_beta = 0.2F, result.query_period = recipe_.query_period;
    const int pairs = result.span_in(sizes_of_layer(index).head_size) / 2;
    for (int pair = 0; pair < (rotary.pairs > 0 ? rotary.pairs : pairs); ++pair) {
      result.inverse_frequencies.push_back(
          static_cast<float>(std::pow(1e4 * (1 + 9 * index), -1.0 * pair / pairs)));
    }
    return result;
  }

  const Recipe& recipe_;
  uint64_t state_;
  uint64_t order_seed_ = 0;  // changes at each norm, so that Linears of one width differ
  size_t projections_ = 0;
  size_t delta_heads_ = 0;
  TensorView input_tables_;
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

Recipe qwen35_like(const Sizes& sizes, const DeltaShape& delta, int attention_period) {
  return {.sizes = sizes,
          .stored = DType::kBF16,
          .head_norms = true,
          .rotaries = {{.span = sizes.head_size / 8 * 2}},
          .output_gates = true,
          .delta = delta,
          .attention_period = attention_period};
}

Recipe gemma4_like(const Sizes& sizes, int window, HeadShape windowed, HeadShape full) {
  return {.sizes = sizes,
          .stored = DType::kBF16,
          .activation = Activation::kGeluTanh,
          .head_norms = true,
          .tied = true,
          .windows = {window, 0},
          .layer_sizes = {{windowed, sizes.mlp_size}, {full, sizes.mlp_size}},
          .rotaries = {{}, {.pairs = full.head_size / 8}},
          .value_norms = true,
          .post_norms = true,
          .residual_scales = true,
          .embedding_scale = std::sqrt(static_cast<float>(sizes.hidden_size)),
          .logit_cap = 4};
}

Recipe mixtral_like(const Sizes& sizes, const MixtureRecipe& mixture) {
  return {.sizes = sizes, .stored = DType::kBF16, .mixture = mixture};
}

Recipe qwen3_moe_like(const Sizes& sizes, const MixtureRecipe& mixture) {
  Recipe recipe{.sizes = sizes, .stored = DType::kBF16, .head_norms = true, .mixture = mixture};
  recipe.mixture.renormalizes = false;
  recipe.mixture.dense_layers = 1;
  return recipe;
}

Recipe qwen35_moe_like(const Sizes& sizes, const DeltaShape& delta, const MixtureRecipe& mixture) {
  Recipe recipe = qwen35_like(sizes, delta, /*attention_period=*/2);
  recipe.mixture = mixture;
  recipe.mixture.shared = recipe.mixture.shared_gate = true;
  return recipe;
}

Recipe gemma4_moe_like(const Sizes& sizes, int window, const MixtureRecipe& mixture) {
  Recipe recipe = gemma4_like(sizes, window, {sizes.heads, sizes.kv_heads, sizes.head_size},
                              {sizes.heads, 1, 2 * sizes.head_size});
  recipe.mixture = mixture;
  recipe.mixture.shared = recipe.mixture.branch_norms = true;
  return recipe;
}

// The limit is low, so that it clamps about a tenth of the gates.
Recipe gpt_oss_like(const Sizes& sizes, int window, const MixtureRecipe& mixture) {
  Recipe recipe{.sizes = sizes,
                .stored = DType::kBF16,
                .qkv_biases = true,
                .other_biases = true,
                .transposed = true,
                .windows = {window, 0},
                .sinks = true,
                .mixture = mixture};
  recipe.mixture.swiglu_limit = 1.25F;
  return recipe;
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
