// An error in a weight costs as much as its input is large. Sizes are estimated as if a layer's
// inputs were independent. The exponents were chosen by the KL divergence of GPT-2 and SmolLM2.
#include "model/column_weights.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>
#include <span>

#include "model/row_norms.h"

namespace warpfuse {
namespace {

using Vector = std::vector<float>;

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
  const auto values = std::make_shared<Vector>(read_vector(vector));
  std::ranges::transform(*values, divisors, values->begin(), std::divides());
  plan.storage.push_back(values);
  return TensorView::of_floats(values->data(), 1, vector.columns);
}

void scale_columns(Linear& stage, Vector scales, Plan& plan) {
  stage.prologue.gain = divided(stage.prologue.gain, scales, plan);
  stage.prologue.bias = divided(stage.prologue.bias, scales, plan);
  if (stage.prefill_copy) stage.prefill_copy->column_scales = scales;
  stage.encoding.column_scales = std::move(scales);
}

bool is_quantized_here(const Linear& stage) {
  const auto is_kept = [&](const Projection& part) { return stage.encoding.keeps(part.weight); };
  return stage.encoding.format.quantized() && !std::ranges::all_of(stage.parts, is_kept);
}

bool becomes_int4(const Linear& stage) {
  return stage.encoding.format.type == QuantType::kInt4 && is_quantized_here(stage);
}

// A few of the head's inputs are huge, by about the square of their gain.
void weigh_head(Plan& plan) {
  Linear& head = plan.head();
  Vector scales;
  for (const float gain : relative(read_vector(head.prologue.gain), 1, 256)) {
    scales.push_back(std::sqrt(gain));
    head.encoding.importance.push_back(gain * gain * gain);
  }
  scale_columns(head, std::move(scales), plan);
  if (head.tied) plan.embed().encoding = head.encoding;
}

// Over an even sample of the rows.
Vector column_variances(const Matrix& table) {
  constexpr int kSamples = 2048;
  Vector values(table.columns());
  Vector sums(values.size());
  Vector squares(values.size());
  float count = 0;
  for (int row = 0; row < table.rows(); row += ceil_div(table.rows(), kSamples), ++count) {
    table.slice_rows(row, 1).read_floats(values.data());
    for (size_t i = 0; i < values.size(); ++i)
      sums[i] += values[i], squares[i] += values[i] * values[i];
  }
  for (size_t i = 0; i < sums.size(); ++i) {
    squares[i] = std::max((squares[i] - sums[i] * sums[i] / count) / count, 0.0F);
  }
  return squares;
}

Vector roots_of(Vector variances) {
  for (float& variance : variances) variance = std::sqrt(variance);
  return variances;
}

// The sizes that an RMS norm leaves, of each of the heads that it is applied to.
Vector after_norm(const Norm& norm, Vector sizes) {
  if (!norm) return sizes;
  const Vector gains = read_vector(norm.gain);
  for (size_t first = 0; first < sizes.size(); first += gains.size()) {
    const auto head = std::span(sizes).subspan(first, gains.size());
    const float squares = std::inner_product(head.begin(), head.end(), head.begin(), 0.0F);
    const float size = std::sqrt(squares / static_cast<float>(head.size()));
    for (size_t i = 0; i < head.size(); ++i) head[i] = gains[i] * (size > 0 ? head[i] / size : 0);
  }
  return sizes;
}

// Follows the sizes of the activations through the layers.
class LayerWeigher {
 public:
  LayerWeigher(Plan& plan, ThreadPool& pool) : plan_(plan), pool_(pool) {
    follow(plan.embed());
    if (plan.imported) variances_[*plan.imported].assign(plan.values[*plan.imported].width, 1);
  }

  void weigh(Stage& stage) {
    std::visit(Overloaded{[&](Linear& linear) { weigh(linear); }, [](Route&) {}, [](Normalize&) {},
                          [](Sample&) {}, [&](auto& other) { follow(other); }},
               stage);
  }

 private:
  static constexpr float kWidestRatio = 16;

  void weigh(Linear& stage) {
    Vector input_sizes = stage.prologue ? read_vector(stage.prologue.gain) : sizes_[stage.input];
    if (becomes_int4(stage)) {
      if (stage.prologue) {
        weigh_normed_columns(stage, input_sizes);
      } else if (!stage.experts) {  // each of which has hidden units of its own
        stage.encoding.importance = relative(input_sizes, 1 / kWidestRatio, kWidestRatio);
      }
    }
    if (stage.prologue.kind == NormKind::kGain) input_sizes = roots_of(variances_[stage.input]);
    stage.experts ? follow(stage, *stage.experts, input_sizes) : follow(stage, input_sizes);
  }

  // Only the columns behind a norm can be scaled for free.
  void weigh_normed_columns(Linear& stage, const Vector& gains) {
    Vector sizes = relative(gains, 1 / kWidestRatio, kWidestRatio);
    for (size_t i = 0; i < sizes.size(); ++i) sizes[i] *= std::sqrt(variances_[stage.input][i]);
    sizes = relative(sizes, 1 / kWidestRatio, kWidestRatio);
    Vector scales = relative(gains, 1, kWidestRatio);
    for (size_t i = 0; i < sizes.size(); ++i)
      scales[i] = std::sqrt(std::sqrt(scales[i] * sizes[i]));
    stage.encoding.importance = std::move(sizes);
    scale_columns(stage, std::move(scales), plan_);
  }

  void follow(const Embed& stage) {
    variances_[stage.output] = column_variances(stage.tokens);
    for (float& variance : variances_[stage.output]) variance *= stage.scale * stage.scale;
  }

  void follow(const Linear& stage, const Vector& input_sizes) {
    const auto sizes_of = [&](const Projection& part) {
      return weighted_row_norms(part.weight, input_sizes, pool_);
    };
    Vector& sizes = sizes_[stage.output];
    switch (stage.epilogue) {
      case Epilogue::kAppendToCache:  // the values are the last part of the last such stage
        if (!stage.writes_cache()) return;
        value_sizes_[stage.cache_write.cache] =
            after_norm(stage.cache_write.value_norm, sizes_of(stage.parts.back()));
        return;
      case Epilogue::kAddResidual:
        return add_to_residual(stage, sizes_of(stage.parts.front()));
      case Epilogue::kStoreOperand:
        for (const Projection& part : stage.parts)
          std::ranges::copy(sizes_of(part), std::back_inserter(sizes));
        return;
      case Epilogue::kStore:
      case Epilogue::kActivate:
      case Epilogue::kActivateGated:
      case Epilogue::kActivateTimes:
        sizes = stage.aux ? sizes_[*stage.aux] : Vector(plan_.values[stage.output].width, 1);
        for (const Projection& part : stage.parts) {
          std::ranges::transform(sizes, sizes_of(part), sizes.begin(), std::multiplies());
        }
        for (const float size : sizes) variances_[stage.output].push_back(size * size);
        return;
    }
  }

  // The first experts stand for those that a row chooses, with equal weights. No others are read.
  void follow(const Linear& stage, const ChosenExperts& experts, const Vector& input_sizes) {
    if (stage.gated()) {
      for (int rank = 0; rank < experts.chosen; ++rank) {
        const std::span<const Projection> parts = stage.parts_of(rank);
        std::ranges::transform(weighted_row_norms(parts[0].weight, input_sizes, pool_),
                               weighted_row_norms(parts[1].weight, input_sizes, pool_),
                               std::back_inserter(sizes_[stage.output]), std::multiplies());
      }
      return;
    }
    Vector added(stage.outputs());
    const auto add = [&](const Vector& sizes, float weight) {
      for (size_t i = 0; i < added.size(); ++i) added[i] = std::hypot(added[i], weight * sizes[i]);
    };
    auto units = input_sizes.begin();
    for (int rank = 0; rank < experts.chosen; ++rank, units += stage.inputs()) {
      add(weighted_row_norms(stage.parts[rank].weight, {units, units + stage.inputs()}, pool_),
          1 / static_cast<float>(experts.chosen));
    }
    added = after_norm(experts.routed_norm, std::move(added));
    if (experts.shared) add(after_norm(experts.shared_norm, sizes_[*experts.shared]), 1);
    add_to_residual(stage, std::move(added));
  }

  // An output gate is about as often open whatever its weights, so it plays no part.
  void follow(const Attention& stage) {
    const HeadShape shape = stage.shape;
    const Vector& values = value_sizes_[stage.cache];
    Vector& sizes = sizes_[stage.output];
    for (int head = 0; head < shape.heads; ++head) {
      const auto first = values.begin() + ptrdiff_t{head / shape.group()} * shape.head_size;
      sizes.insert(sizes.end(), first, first + shape.head_size);
    }
  }

  // An element of Sᵀq is a weighted sum of that element of the values.
  void follow(const Recurrence& stage) {
    const DeltaRule& rule = stage.rule;
    const int first_value = rule.shape.first_value();
    Vector values =
        weighted_row_norms(rule.convolution.slice_rows(first_value, rule.shape.outputs()),
                           Vector(kConvolutionTaps, 1), pool_);
    multiply(values, {stage.channels.value, stage.channels.first + first_value});
    multiply(sizes_[stage.output] = after_norm(rule.norm, std::move(values)), stage.z);
  }

  void multiply(Vector& sizes, Columns factors) const {
    for (size_t i = 0; i < sizes.size(); ++i) sizes[i] *= sizes_[factors.value][factors.first + i];
  }

  void add_to_residual(const Linear& stage, Vector added) {
    constexpr float kShare = 0.05F;  // left by averaging over tokens, or by the activation
    const auto& [norm, scale] = stage.post_norm;
    const float share = norm ? 1 : kShare;
    added = after_norm(norm, std::move(added));
    Vector& variances = variances_[stage.output] = variances_[stage.aux.value()];
    for (size_t i = 0; i < added.size(); ++i)
      variances[i] = (variances[i] + share * added[i] * added[i]) * scale * scale;
    sizes_[stage.output] = roots_of(variances);
  }

  Plan& plan_;
  ThreadPool& pool_;
  // Of each element.
  std::vector<Vector> sizes_{plan_.values.size()};          // by value
  std::vector<Vector> variances_{plan_.values.size()};      // by value
  std::vector<Vector> value_sizes_{plan_.caches().size()};  // by cache
};

void weigh_layers(Plan& plan, ThreadPool& pool, const std::function<void()>& poll) {
  const auto needs_weights = [](const Stage& stage) {
    return std::holds_alternative<Linear>(stage) && becomes_int4(std::get<Linear>(stage));
  };
  if (std::ranges::none_of(plan.layers(), needs_weights)) return;
  LayerWeigher weigher(plan, pool);
  for (Stage& stage : plan.layers()) {
    if (poll) poll();
    weigher.weigh(stage);
  }
}

}  // namespace

void weigh_columns(Plan& model, ThreadPool& pool, const std::function<void()>& poll) {
  for_each_plan(model, [&](Plan& plan) {
    if (!plan.head().borrowed) {
      if (is_quantized_here(plan.head())) weigh_head(plan);
    } else if (const Vector& scales = model.head().encoding.column_scales; !scales.empty()) {
      scale_columns(plan.head(), scales, plan);
    }
    weigh_layers(plan, pool, poll);
  });
}

}  // namespace warpfuse
