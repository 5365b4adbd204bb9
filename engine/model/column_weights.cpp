// An error in a weight costs as much as its input is large. Sizes are estimated as if a layer's
// inputs were independent. The exponents were chosen by the KL divergence of GPT-2 and SmolLM2.
#include "model/column_weights.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>

namespace warpfuse {
namespace {

using Vector = std::vector<float>;

Vector read(const TensorView& vector) {
  Vector values(vector.columns);
  Matrix(vector).read_floats(values.data());
  return values;
}

// Magnitudes in units of their median, within limits.
Vector relative(Vector sizes, float smallest, float largest) {
  for (float& size : sizes) size = std::isfinite(size) ? std::abs(size) : 0;
  Vector sorted = sizes;
  std::ranges::nth_element(sorted, sorted.begin() + std::ssize(sorted) / 2);
  const float median = sorted[sorted.size() / 2];
  for (float& size : sizes) size = median > 0 ? std::clamp(size / median, smallest, largest) : 1;
  return sizes;
}

TensorView divided(const TensorView& vector, const Vector& divisors, Plan& plan) {
  if (!vector) return vector;
  const auto values = std::make_shared<Vector>(read(vector));
  std::ranges::transform(*values, divisors, values->begin(), std::divides());
  plan.storage.push_back(values);
  return TensorView::of_floats(values->data(), 1, vector.columns);
}

void scale_columns(Linear& stage, Vector scales, Plan& plan) {
  stage.prologue.gain = divided(stage.prologue.gain, scales, plan);
  stage.prologue.bias = divided(stage.prologue.bias, scales, plan);
  if (stage.prompt_copy) stage.prompt_copy->column_scales = scales;
  stage.encoding.column_scales = std::move(scales);
}

bool is_quantized_here(const Linear& stage) {
  const auto is_kept = [&](const Projection& part) { return stage.encoding.keeps(part.weight); };
  return stage.encoding.format.quantized() && !std::ranges::all_of(stage.parts, is_kept);
}

bool becomes_int4(const Linear& stage) {
  return stage.encoding.format.codes == Codes::kInt4 && is_quantized_here(stage);
}

// A few of the head's inputs are huge, by about the square of their gain.
void weigh_head(Plan& plan) {
  Linear& head = plan.head();
  Vector scales;
  for (const float gain : relative(read(head.prologue.gain), 1, 256)) {
    scales.push_back(std::sqrt(gain));
    head.encoding.importance.push_back(gain * gain * gain);
  }
  scale_columns(head, std::move(scales), plan);
  if (plan.tied()) plan.embed().encoding = head.encoding;
}

// Over an even sample of the rows.
Vector column_variances(const TensorView& table) {
  constexpr int64_t kSamples = 2048;
  Vector sums(table.columns);
  Vector squares(table.columns);
  float count = 0;
  for (int64_t row = 0; row < table.rows; row += ceil_div(table.rows, kSamples), ++count) {
    const Vector values = read(table.slice_rows(row, 1));
    for (size_t i = 0; i < values.size(); ++i)
      sums[i] += values[i], squares[i] += values[i] * values[i];
  }
  for (size_t i = 0; i < sums.size(); ++i) {
    squares[i] = std::max((squares[i] - sums[i] * sums[i] / count) / count, 0.0F);
  }
  return squares;
}

// The Euclidean length of the elementwise product.
float length_of_product(const float* row, const Vector& sizes) {
  constexpr size_t kLanes = 16;  // lets the compiler use vectors
  std::array<float, kLanes> sums{};
  const auto add = [&](size_t lane, size_t i) {
    sums[lane] += (row[i] * sizes[i]) * (row[i] * sizes[i]);
  };
  const size_t whole = sizes.size() / kLanes * kLanes;
  for (size_t first = 0; first < whole; first += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) add(lane, first + lane);
  }
  for (size_t i = whole; i < sizes.size(); ++i) add(0, i);
  return std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0F));
}

// Follows the sizes of the activations through the layers.
class LayerWeigher {
 public:
  LayerWeigher(Plan& plan, ThreadPool& pool)
      : plan_(plan), pool_(pool), residual_variances_(column_variances(plan.embed().tokens)) {}

  void weigh(Linear& stage) {
    stage.input == Input::kResidual ? weigh_reader(stage) : weigh_writer(stage);
  }

 private:
  static constexpr float kWidestRatio = 16;

  // Only the columns behind a norm can be scaled for free.
  void weigh_reader(Linear& stage) {
    const Vector gains = read(stage.prologue.gain);
    const bool attends = std::holds_alternative<AppendToCache>(stage.epilogue);
    inner_sizes_ = attends ? attended_sizes(stage, gains) : hidden_sizes(stage, gains);
    if (!becomes_int4(stage)) return;

    Vector sizes = relative(gains, 1 / kWidestRatio, kWidestRatio);
    for (size_t i = 0; i < sizes.size(); ++i) sizes[i] *= std::sqrt(residual_variances_[i]);
    sizes = relative(sizes, 1 / kWidestRatio, kWidestRatio);
    Vector scales = relative(gains, 1, kWidestRatio);
    for (size_t i = 0; i < sizes.size(); ++i)
      scales[i] = std::sqrt(std::sqrt(scales[i] * sizes[i]));
    stage.encoding.importance = std::move(sizes);
    scale_columns(stage, std::move(scales), plan_);
  }

  void weigh_writer(Linear& stage) {
    constexpr float kShare = 0.05F;  // left by averaging over tokens, or by the activation
    if (becomes_int4(stage))
      stage.encoding.importance = relative(inner_sizes_, 1 / kWidestRatio, kWidestRatio);
    const Vector added = output_sizes(stage.parts.front().weight, inner_sizes_);
    for (size_t i = 0; i < added.size(); ++i)
      residual_variances_[i] += kShare * added[i] * added[i];
  }

  Vector attended_sizes(const Linear& stage, const Vector& gains) const {
    const Dimensions& d = plan_.dimensions;
    const Vector values = output_sizes(stage.parts.back().weight, gains);
    Vector sizes;
    for (int head = 0; head < d.heads; ++head) {
      const auto first = values.begin() + ptrdiff_t{head / (d.heads / d.kv_heads)} * d.head_size;
      sizes.insert(sizes.end(), first, first + d.head_size);
    }
    return sizes;
  }

  Vector hidden_sizes(const Linear& stage, const Vector& gains) const {
    Vector sizes(plan_.dimensions.mlp_size, 1);
    for (const Projection& part : stage.parts) {
      std::ranges::transform(sizes, output_sizes(part.weight, gains), sizes.begin(),
                             std::multiplies());
    }
    return sizes;
  }

  Vector output_sizes(const Matrix& matrix, const Vector& input_sizes) const {
    constexpr int kRowsAtOnce = 16;
    Vector sizes(matrix.rows());
    const int share = ceil_div(matrix.rows(), pool_.threads());
    pool_.parallel_for(pool_.threads(), [&](int task) {
      Vector rows(kRowsAtOnce * input_sizes.size());
      const int end = std::min((task + 1) * share, matrix.rows());
      for (int first = task * share; first < end; first += kRowsAtOnce) {
        const int count = std::min(kRowsAtOnce, end - first);
        matrix.slice_rows(first, count).read_floats(rows.data());
        for (int row = 0; row < count; ++row) {
          sizes[first + row] = length_of_product(&rows[row * input_sizes.size()], input_sizes);
        }
      }
    });
    return sizes;
  }

  Plan& plan_;
  ThreadPool& pool_;
  Vector residual_variances_;
  Vector inner_sizes_;  // of attention's output or the hidden units, whichever comes next
};

}  // namespace

void weigh_columns(Plan& plan, ThreadPool& pool, const std::function<void()>& poll) {
  if (is_quantized_here(plan.head())) weigh_head(plan);
  const auto needs_weights = [](const Stage& stage) {
    return std::holds_alternative<Linear>(stage) && becomes_int4(std::get<Linear>(stage));
  };
  if (std::ranges::none_of(plan.layers(), needs_weights)) return;
  LayerWeigher weigher(plan, pool);
  for (Stage& stage : plan.layers()) {
    if (poll) poll();
    if (auto* linear = std::get_if<Linear>(&stage)) weigher.weigh(*linear);
  }
}

}  // namespace warpfuse
