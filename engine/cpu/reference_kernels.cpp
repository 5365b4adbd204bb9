#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>
#include <numeric>
#include <utility>

#include "cpu/kernels.h"
#include "quant/whole_rows.h"

namespace warpfuse::cpu {
namespace {

// Single rows.

void widen_row(DType dtype, const std::byte* x, float* y, int size) {
  for (int index = 0; index < size; ++index)
    y[index] = load_float(dtype, x + index * size_of(dtype));
}

void narrow_row(DType dtype, const float* x, std::byte* y, int size) {
  with_element_type(dtype, [&]<class Element>() {
    for (int index = 0; index < size; ++index)
      narrow(x[index], reinterpret_cast<Element*>(y)[index]);
  });
}

void normalize(const Norm& norm, const float* x, float* y, int size) {
  double mean = 0;
  if (subtracts_mean(norm.kind)) {
    for (int index = 0; index < size; ++index) mean += x[index];
    mean /= size;
  }
  double squares = 0;
  for (int index = 0; index < size; ++index) squares += (x[index] - mean) * (x[index] - mean);
  const double scale =
      norm.kind == NormKind::kGain ? 1 : 1 / std::sqrt(squares / size + norm.epsilon);

  const auto* gain = reinterpret_cast<const float*>(norm.gain.data);
  const auto* bias = reinterpret_cast<const float*>(norm.bias.data);
  for (int index = 0; index < size; ++index) {
    const double scaled = (x[index] - mean) * scale * gain[index];
    y[index] = static_cast<float>(bias == nullptr ? scaled : scaled + bias[index]);
  }
}

double activated(Activation activation, double x) {
  using std::numbers::pi;
  switch (activation) {
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kGeluErf:
      return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x)));
  }
  __builtin_unreachable();
}

double clamped_swiglu(double limit, double gate, double up) {
  gate = std::min(gate, limit);
  return (std::clamp(up, -limit, limit) + 1) * gate / (1 + std::exp(-kClampedSwigluSlope * gate));
}

void activate_row(Activation activation, const float* x, float* y, int size) {
  for (int index = 0; index < size; ++index) {
    y[index] = static_cast<float>(activated(activation, x[index]));
  }
}

void softmax(const float* x, float* y, int size) {
  const double peak = *std::max_element(x, x + size);
  double total = 0;
  for (int index = 0; index < size; ++index) total += std::exp(x[index] - peak);
  for (int index = 0; index < size; ++index) {
    y[index] = static_cast<float>(std::exp(x[index] - peak) / total);
  }
}

void gate_row(const float* gates, float* x, int size) {
  for (int index = 0; index < size; ++index)
    x[index] = static_cast<float>(x[index] / (1 + std::exp(-double{gates[index]})));
}

void cap_row(float cap, float* x, int size) {
  for (float& value : std::span(x, size)) {
    if (std::isfinite(value)) value = static_cast<float>(cap * std::tanh(double{value} / cap));
  }
}

// Products.

std::span<float> operand(const Product& product, size_t row) {
  const size_t columns = product.matrix.columns;
  return {reinterpret_cast<float*>(product.operands) + row * columns, columns};
}

void prepare(const Product& product, int row, const float* x) {
  const std::span<float> inputs = operand(product, row);
  std::copy_n(x, inputs.size(), inputs.begin());
  if (product.quantizer.type != QuantType::kNone) round_inputs(product.quantizer, inputs);
}

double dot(std::span<const float> x, const float* y) {
  return std::transform_reduce(x.begin(), x.end(), y, 0.0, std::plus(), std::multiplies<double>());
}

void multiply(const Product& product, Range panels) {
  const int outputs = product.epilogue == Epilogue::kActivateGated ? kPanelRows / 2 : kPanelRows;
  const size_t columns = product.matrix.columns;
  std::vector<float> weights(kPanelRows * columns);
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    for (int output = 0; output < kPanelRows; ++output) {
      product.matrix.read_row(panel * kPanelRows + output, &weights[output * columns]);
    }
    for (int row = 0; row < product.rows; ++row) {
      const auto value_of = [&](int output) {
        return dot(operand(product, row), &weights[output * columns]) +
               product.bias[panel * kPanelRows + output];
      };
      const auto result_of = [&](int output, int column) {
        const double y = value_of(output);
        switch (product.epilogue) {
          case Epilogue::kStore:
          case Epilogue::kStoreOperand:
          case Epilogue::kAppendToCache:
            return y;
          case Epilogue::kAddResidual:
            return y + product.aux[row][column];
          case Epilogue::kActivate:
            return activated(product.activation, y);
          case Epilogue::kActivateGated:
            if (product.swiglu_limit > 0)
              return clamped_swiglu(product.swiglu_limit, y, value_of(outputs + output));
            return activated(product.activation, y) * value_of(outputs + output);
          case Epilogue::kActivateTimes:
            return activated(product.activation, y) * product.aux[row][column];
        }
        __builtin_unreachable();
      };
      for (int output = 0; output < outputs; ++output) {
        const int column = panel * outputs + output;
        product.y[row][column] = static_cast<float>(result_of(output, column));
      }
    }
  }
}

// Attention.

float rounded_to(DType dtype, float value) {
  return with_element_type(dtype, [&]<class Element>() {
    Element element;
    narrow(value, element);
    return widen(element);
  });
}

void append(const KvPool& pool, const KvPool::Entry& entry) {
  pool.with_elements([&]<class Element>() {
    const Panels keys = pool.keys<Element>(entry.page, entry.head);
    const Panels values = pool.values<Element>(entry.page, entry.head);
    for (int index = 0; index < pool.head_size(); ++index) {
      const auto put = [&](const float* head, Element* place) {
        if (head != nullptr) narrow(rounded_to(pool.dtype(), head[index]), *place);
      };
      put(entry.key, keys.address(entry.token, index));
      put(entry.value, values.address(index, entry.token));
    }
  });
}

void read_key(const KvPool& pool, int page, int head, int token, float* key) {
  pool.with_elements([&]<class Element>() {
    const Panels keys = pool.keys<Element>(page, head);
    for (int index = 0; index < pool.head_size(); ++index) {
      key[index] = widen(*keys.address(token, index));
    }
  });
}

void read_value(const KvPool& pool, int page, int head, int token, float* value) {
  pool.with_elements([&]<class Element>() {
    const Panels values = pool.values<Element>(page, head);
    for (int index = 0; index < pool.head_size(); ++index) {
      value[index] = widen(*values.address(index, token));
    }
  });
}

// A WeightedSum in double precision.
struct RunningSum {
  void add(double score, std::span<const float> value) {
    const double old_peak = std::exchange(peak, std::max(peak, static_cast<float>(score)));
    const double decay = std::exp(old_peak - peak);
    const double weight = std::exp(score - peak);
    total = total * decay + weight;
    for (size_t index = 0; index < value.size(); ++index)
      sums[index] = sums[index] * decay + weight * value[index];
  }

  std::array<double, kMaxHeadSize> sums{};
  float peak = std::numeric_limits<float>::lowest();
  double total = 0;
};

void attend(const Queries& queries) {
  const size_t size = queries.pool->head_size();
  const auto first = [](const Query& query) { return query.positions.begin; };
  const auto end = [](const Query& query) { return query.positions.end; };
  const Range seen{first(std::ranges::min(queries.each, {}, first)),
                   end(std::ranges::max(queries.each, {}, end))};
  std::array<RunningSum, kMaxTileRows> running;
  for (int position = seen.begin; position < seen.end; ++position) {
    const int page = queries.pages[position / kPageTokens];
    float key[kMaxHeadSize];
    float value[kMaxHeadSize];
    read_key(*queries.pool, page, queries.kv_head, position % kPageTokens, key);
    read_value(*queries.pool, page, queries.kv_head, position % kPageTokens, value);
    for (size_t row = 0; row < queries.each.size(); ++row) {
      const Query& query = queries.each[row];
      if (position < first(query) || position >= end(query)) continue;
      running[row].add(dot({query.head, size}, key) * queries.scale, {value, size});
    }
  }
  for (size_t row = 0; row < queries.each.size(); ++row) {
    WeightedSum& result = *queries.each[row].result;
    std::copy_n(running[row].sums.begin(), size, result.sums);
    result.peak = running[row].peak;
    result.total = static_cast<float>(running[row].total);
  }
}

void add_gradients(const GradientPass& pass, GradientTile& tile) {
  const size_t size = pass.pool->head_size();
  const auto read = [&](int head, int position) {
    std::vector<float> values(size);
    read_key(*pass.pool, position / kPageTokens, head, position % kPageTokens, values.data());
    return values;
  };
  for (int row = 0; row < tile.rows; ++row) {
    for (int position = tile.positions[row].begin; position < tile.positions[row].end; ++position) {
      const std::vector<float> head = read(pass.head, position);
      const std::vector<float> partner = read(pass.partner, position);
      const int query = pass.rows_are_keys ? position : row;
      const double weight =
          std::exp(dot(head, tile.heads[row]) * pass.scale - pass.log_sums[query]);
      const double slope = weight * (dot(partner, tile.partners[row]) - pass.offsets[query]);
      for (size_t index = 0; index < size; ++index) {
        tile.head_gradients[row][index] += static_cast<float>(slope * pass.scale * head[index]);
        if (pass.rows_are_keys) {
          tile.value_gradients[row][index] += static_cast<float>(weight * partner[index]);
        }
      }
    }
  }
}

// The gated delta rule.

void apply_delta_rule(Panels<float> state, int value_size, std::span<DeltaRow> rows) {
  for (DeltaRow& row : rows) {
    for (int output = 0; output < value_size; ++output) {
      const auto decayed = [&](int input) {
        return double{row.decay} * *state.address(output, input);
      };
      double recalled = 0;
      for (int input = 0; input < state.columns; ++input)
        recalled += decayed(input) * row.key[input];
      const double delta = row.beta * (row.value[output] - recalled);
      double result = 0;
      for (int input = 0; input < state.columns; ++input) {
        const double updated = decayed(input) + row.key[input] * delta;
        *state.address(output, input) = static_cast<float>(updated);
        result += updated * row.query[input];
      }
      row.value[output] = static_cast<float>(result);
    }
  }
}

// Sampling.

Peak find_peak(std::span<const float> scores) {
  return {static_cast<int32_t>(std::ranges::max_element(scores) - scores.begin()),
          std::ranges::all_of(scores, [](float score) { return std::isfinite(score); })};
}

size_t find_at_least(std::span<const float> values, size_t begin, float floor) {
  while (begin < values.size() && !(values[begin] >= floor)) ++begin;
  return begin;
}

double sum_exponentials(std::span<const float> scores, float peak) {
  double total = 0;
  for (const float score : scores) total += std::exp(score - peak);
  return total;
}

uint64_t fill_masses(const Candidates& candidates, float* masses) {
  uint64_t total = 0;
  for (const float score : candidates.scores) {
    const uint64_t mass = score < candidates.lowest
                              ? 0
                              : mass_of(temper(score, candidates.best, candidates.temperature));
    *masses++ = static_cast<float>(mass);
    total += mass;
  }
  return total;
}

int32_t gumbel_max(const Candidates& candidates, float lowest_tempered, uint64_t key) {
  int32_t winner = 0;
  float highest = -std::numeric_limits<float>::infinity();
  for (int32_t token = 0; token < std::ssize(candidates.scores); ++token) {
    const float tempered =
        temper(candidates.scores[token], candidates.best, candidates.temperature);
    if (candidates.scores[token] < candidates.lowest || tempered < lowest_tempered) continue;
    const float noisy = tempered + gumbel_noise(key, token);
    if (noisy > highest) {
      highest = noisy;
      winner = token;
    }
  }
  return winner;
}

}  // namespace

constinit const Kernels kReferenceKernels{
    .name = "reference",
    .widen_row = widen_row,
    .narrow_row = narrow_row,
    .normalize = normalize,
    .activate_row = activate_row,
    .softmax = softmax,
    .gate_row = gate_row,
    .cap_row = cap_row,
    .prepare = prepare,
    .multiply = multiply,
    .append = append,
    .attend = attend,
    .add_gradients = add_gradients,
    .apply_delta_rule = apply_delta_rule,
    .find_peak = find_peak,
    .find_at_least = find_at_least,
    .sum_exponentials = sum_exponentials,
    .fill_masses = fill_masses,
    .cutoff = cutoff_by_sorting,
    .gumbel_max = gumbel_max,
};

}  // namespace warpfuse::cpu
