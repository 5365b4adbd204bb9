#include "cpu/float64_model.h"

#include <cmath>
#include <numbers>
#include <numeric>

namespace warpfuse::test {
namespace {

using Vector = std::vector<double>;
using Heads = std::vector<Vector>;

Vector row_of(const TensorView& tensor, int64_t row) {
  Vector values(tensor.columns);
  for (int64_t column = 0; column < tensor.columns; ++column)
    values[column] = tensor.at(row, column);
  return values;
}

double dot(const Vector& x, const Vector& y) {
  return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
}

void add(Vector& x, const Vector& y, double factor = 1) {
  for (size_t index = 0; index < x.size(); ++index) x[index] += factor * y[index];
}

Vector normed(const Norm& norm, Vector x) {
  if (norm.kind == NormKind::kNone) return x;
  const auto size = static_cast<double>(x.size());
  const Vector ones(x.size(), 1);
  if (norm.kind == NormKind::kLayer) add(x, ones, -dot(x, ones) / size);
  const double deviation = std::sqrt(dot(x, x) / size + norm.epsilon);
  for (int index = 0; index < std::ssize(x); ++index)
    x[index] *= norm.gain.at(0, index) / deviation;
  if (norm.bias) add(x, row_of(norm.bias, 0));
  return x;
}

Vector projected(const Projection& projection, const Vector& x) {
  Vector y(projection.weight.rows());
  std::vector<float> weights(y.size() * x.size());
  projection.weight.read_floats(weights.data());
  for (size_t row = 0; row < y.size(); ++row)
    y[row] = std::inner_product(x.begin(), x.end(), &weights[row * x.size()], 0.0);
  if (projection.bias) add(y, row_of(projection.bias, 0));
  return y;
}

Heads split(const Vector& x, int head_size) {
  Heads heads;
  for (auto head = x.begin(); head != x.end(); head += head_size)
    heads.emplace_back(head, head + head_size);
  return heads;
}

void rotate(const Rope& rope, int position, Vector& head) {
  const Vector old = head;
  const size_t half = head.size() / 2;
  for (size_t index = 0; index < head.size(); ++index) {
    const double angle = static_cast<float>(position) * rope.inverse_frequencies[index % half];
    const double partner = index < half ? -old[index + half] : old[index - half];
    head[index] = rope.magnitude * (old[index] * std::cos(angle) + partner * std::sin(angle));
  }
}

struct Past {
  Heads keys, values;
};

Vector attention(const ModelSpec& spec, const LayerSpec& layer, const Vector& x,
                 std::vector<Past>& past) {
  const HeadShape size = layer.heads;
  const int position = static_cast<int>(past.size());
  const auto heads_of = [&](const Projection& projection, const Norm& norm) {
    Heads heads = split(projected(projection, x), size.head_size);
    for (Vector& head : heads) {
      head = normed(norm, head);
      if (layer.rope) rotate(spec.ropes[*layer.rope], position, head);
    }
    return heads;
  };
  const Heads queries = heads_of(layer.query, layer.query_norm);
  past.push_back(
      {heads_of(layer.key, layer.key_norm), split(projected(layer.value, x), size.head_size)});

  Vector joined;
  for (int head = 0; head < size.heads; ++head) {
    const int source = head * size.kv_heads / size.heads;
    Vector sum(size.head_size);
    double total = 0;
    for (int seen = 0; seen <= position; ++seen) {
      if (layer.window != 0 && position - seen >= layer.window) continue;
      const double weight =
          std::exp(layer.attention_scale * dot(queries[head], past[seen].keys[source]));
      add(sum, past[seen].values[source], weight);
      total += weight;
    }
    for (const double value : sum) joined.push_back(value / total);
  }
  return projected(layer.output, joined);
}

double activated(Activation activation, double x) {
  if (activation == Activation::kSilu) return x * (1 + std::tanh(x / 2)) / 2;
  if (activation == Activation::kGeluErf) return x * std::erfc(-x / std::numbers::sqrt2) / 2;
  return x / (1 + std::exp(-std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * std::pow(x, 3))));
}

Vector mlp(const LayerSpec& layer, const Vector& x) {
  Vector hidden = projected(layer.up, x);
  if (layer.gate.weight) {
    const Vector gate = projected(layer.gate, x);
    for (size_t index = 0; index < gate.size(); ++index)
      hidden[index] *= activated(layer.activation, gate[index]);
  } else {
    for (double& value : hidden) value = activated(layer.activation, value);
  }
  return projected(layer.down, hidden);
}

}  // namespace

std::vector<Vector> float64_logits(const ModelSpec& spec, const std::vector<int32_t>& tokens) {
  std::vector<std::vector<Past>> pasts(spec.layers.size());
  std::vector<Vector> logits;
  for (int position = 0; position < std::ssize(tokens); ++position) {
    Vector x = row_of(spec.token_embedding, tokens[position]);
    if (spec.position_embedding) add(x, row_of(spec.position_embedding, position));
    for (size_t index = 0; index < spec.layers.size(); ++index) {
      const LayerSpec& layer = spec.layers[index];
      add(x, attention(spec, layer, normed(layer.attention_norm, x), pasts[index]));
      add(x, mlp(layer, normed(layer.mlp_norm, x)));
    }
    logits.push_back(projected(spec.head, normed(spec.final_norm, x)));
  }
  return logits;
}

}  // namespace warpfuse::test
