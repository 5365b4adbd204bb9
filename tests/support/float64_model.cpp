#include "support/float64_model.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <numbers>
#include <numeric>

namespace warpfuse::test {
namespace {

using Vector = std::vector<double>;
using Heads = std::vector<Vector>;

Vector row_of(const Matrix& matrix, int row) {
  std::vector<float> values(matrix.columns());
  matrix.slice_rows(row, 1).read_floats(values.data());
  return {values.begin(), values.end()};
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

void scale(Vector& x, double factor) {
  for (double& value : x) value *= factor;
}

double sigmoid(double x) { return (1 + std::tanh(x / 2)) / 2; }

void rotate(const Rope& rope, int position, Vector& head) {
  const size_t half = (rope.span == 0 ? head.size() : rope.span) / 2;
  for (size_t pair = 0; pair < rope.inverse_frequencies.size(); ++pair) {
    const double angle = static_cast<float>(position) * rope.inverse_frequencies[pair];
    const std::complex turned =
        std::complex(head[pair], head[pair + half]) * std::polar<double>(rope.magnitude, angle);
    head[pair] = turned.real();
    head[pair + half] = turned.imag();
  }
}

// What a layer keeps of the rows so far.
struct Past {
  std::vector<Heads> keys, values;  // by position
  std::vector<Vector> channels;     // by position, before the convolution
  std::vector<Heads> states;        // [value head][value][key]
};

Vector attention(const ModelSpec& spec, const LayerSpec& layer, const Vector& x, int position,
                 Past& past) {
  const HeadShape size = layer.heads;
  const auto heads_of = [&](const Projection& part) {
    return split(projected(part, x), size.head_size);
  };
  const auto rotated = [&](const Norm& norm, Vector head) {
    head = normed(norm, head);
    if (layer.rope) rotate(spec.ropes[*layer.rope], position, head);
    return head;
  };
  if (!layer.cache_of) {
    for (Vector& key : past.keys.emplace_back(heads_of(layer.key)))
      key = rotated(layer.key_norm, key);
    for (Vector& value : past.values.emplace_back(heads_of(layer.value)))
      value = normed(layer.value_norm, value);
  }

  const Heads queries = heads_of(layer.query);
  auto next = queries.begin();
  Vector joined;
  for (int head = 0; head < size.heads; ++head) {
    Vector query = rotated(layer.query_norm, *next++);
    if (layer.rope) {
      const Rope& rope = spec.ropes[*layer.rope];
      scale(query,
            1 + rope.query_beta * std::log(1 + std::floor(1.0 * position / rope.query_period)));
    }
    const int source = head * size.kv_heads / size.heads;
    Vector sum(size.head_size);
    double total = layer.sinks ? std::exp(double{layer.sinks.at(0, head)}) : 0;
    for (int seen = 0; seen <= position; ++seen) {
      if (layer.window != 0 && position - seen >= layer.window) continue;
      const double weight = std::exp(layer.attention_scale * dot(query, past.keys[seen][source]));
      add(sum, past.values[seen][source], weight);
      total += weight;
    }
    const Vector gate = size.gated ? *next++ : Vector(sum.size(), INFINITY);
    for (size_t index = 0; index < sum.size(); ++index)
      joined.push_back(sum[index] / total * sigmoid(gate[index]));
  }
  return projected(layer.output, joined);
}

Vector convolved(const TensorView& taps, const std::vector<Vector>& rows) {
  Vector result(taps.rows);
  for (int channel = 0; channel < taps.rows; ++channel) {
    double sum = 0;
    for (int ago = 0; ago < std::min(taps.columns, std::ssize(rows)); ++ago)
      sum += taps.at(channel, taps.columns - 1 - ago) * rows.rbegin()[ago][channel];
    result[channel] = sum * sigmoid(sum);
  }
  return result;
}

Vector delta_rule(const LayerSpec& layer, const Vector& x, Past& past) {
  const LinearAttention& parts = *layer.linear_attention;
  const DeltaRule& rule = parts.rule;
  const auto [key_heads, value_heads, key_size, value_size] = rule.shape;
  past.channels.push_back(projected(parts.channels, x));
  past.states.resize(value_heads, Heads(value_size, Vector(key_size)));
  const Vector channels = convolved(rule.convolution, past.channels);
  const auto first_value = channels.begin() + 2 * key_heads * key_size;
  Heads queries_and_keys = split({channels.begin(), first_value}, key_size);
  for (Vector& head : queries_and_keys) scale(head, 1 / std::sqrt(dot(head, head) + 1e-6));
  const Heads values = split({first_value, channels.end()}, value_size);
  const Vector a = projected(parts.a, x);
  const Vector b = projected(parts.b, x);

  Vector joined;
  for (int head = 0; head < value_heads; ++head) {
    const int source = head * key_heads / value_heads;
    const Vector& key = queries_and_keys[key_heads + source];
    const double decay = std::pow(sigmoid(-a[head] - rule.dt_bias.at(0, head)),
                                  std::exp(double{rule.a_log.at(0, head)}));
    Vector output;
    for (Vector& column : past.states[head]) {
      scale(column, decay);
      add(column, key, sigmoid(b[head]) * (values[head][output.size()] - dot(column, key)));
      output.push_back(dot(column, queries_and_keys[source]) / std::sqrt(key_size));
    }
    for (const double value : normed(rule.norm, output)) joined.push_back(value);
  }
  const Vector z = projected(parts.z, x);
  for (size_t index = 0; index < z.size(); ++index) joined[index] *= z[index] * sigmoid(z[index]);
  return projected(layer.output, joined);
}

double activated(Activation activation, double x) {
  if (activation == Activation::kSilu) return x * sigmoid(x);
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

Vector expert_output(const LayerSpec& layer, const Expert& expert, const Vector& x) {
  const double limit = layer.mixture->swiglu_limit;
  const Vector gates = projected(expert.gate, x);
  Vector hidden = projected(expert.up, x);
  for (size_t index = 0; index < hidden.size(); ++index) {
    double& unit = hidden[index];
    if (limit == 0) {
      unit *= activated(layer.activation, gates[index]);
    } else {
      const double gate = std::min(gates[index], limit);
      unit = (std::clamp(unit, -limit, limit) + 1) * gate * sigmoid(1.702 * gate);
    }
  }
  return projected(expert.down, hidden);
}

Vector mixture_branch(const LayerSpec& layer, const Vector& x, double& margin) {
  const Mixture& mixture = *layer.mixture;
  const RoutingRule& rule = mixture.rule;
  const Vector seen = normed(mixture.router_norm, x);
  const Vector logits = projected(mixture.router, seen);
  std::vector<int> order(rule.experts);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int expert) { return -logits[expert]; });
  if (rule.chosen < rule.experts)
    margin = std::min(margin, logits[order[rule.chosen - 1]] - logits[order[rule.chosen]]);

  if (rule.renormalizes) order.resize(rule.chosen);
  double total = 0;
  for (const int expert : order) total += std::exp(logits[expert]);
  order.resize(rule.chosen);
  Vector sum(x.size());
  for (const int expert : order) {
    add(sum, expert_output(layer, mixture.experts[expert], normed(mixture.norm, x)),
        std::exp(logits[expert]) / total * (rule.scales ? rule.scales.at(0, expert) : 1));
  }
  sum = normed(mixture.routed_norm, sum);
  if (layer.up.weight) {
    add(sum, normed(mixture.shared_norm, mlp(layer, normed(layer.mlp_norm, x))),
        mixture.shared_gate.weight ? sigmoid(projected(mixture.shared_gate, seen)[0]) : 1);
  }
  return sum;
}

Vector input_branch(const LayerSpec& layer, int32_t token, const Vector& embedded,
                    const Vector& x) {
  const LayerInput& input = *layer.input;
  Vector hidden = normed(input.norm, projected(input.projection, embedded));
  add(hidden, row_of(input.embedding, token), input.embedding_scale);
  const Vector gate = projected(input.gate, x);
  for (size_t index = 0; index < gate.size(); ++index)
    hidden[index] *= activated(layer.activation, gate[index]);
  return normed(input.output_norm, projected(input.output, hidden));
}

}  // namespace

Float64Result run_in_float64(const ModelSpec& spec, const std::vector<int32_t>& tokens) {
  std::vector<Past> pasts(spec.layers.size());
  Float64Result result;
  auto& [logits, margin] = result;
  for (int position = 0; position < std::ssize(tokens); ++position) {
    Vector x = row_of(spec.token_embedding, tokens[position]);
    scale(x, spec.embedding_scale);
    if (spec.position_embedding) add(x, row_of(spec.position_embedding, position));
    const Vector embedded = x;
    for (int index = 0; index < std::ssize(spec.layers); ++index) {
      const LayerSpec& layer = spec.layers[index];
      Past& past = pasts[layer.cache_of.value_or(index)];
      const Vector input = normed(layer.attention_norm, x);
      add(x, normed(layer.attention_post_norm,
                    layer.linear_attention ? delta_rule(layer, input, past)
                                           : attention(spec, layer, input, position, past)));
      add(x, normed(layer.mlp_post_norm, layer.mixture ? mixture_branch(layer, x, margin)
                                                       : mlp(layer, normed(layer.mlp_norm, x))));
      if (layer.input) add(x, input_branch(layer, tokens[position], embedded, x));
      scale(x, layer.residual_scale);
    }
    for (double& logit : logits.emplace_back(projected(spec.head, normed(spec.final_norm, x)))) {
      if (spec.logit_cap > 0) logit = spec.logit_cap * std::tanh(logit / spec.logit_cap);
    }
  }
  return result;
}

}  // namespace warpfuse::test
