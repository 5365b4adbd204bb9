// The decoder as a flat list of fused stages: all that a back end knows of a model.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "core/math.h"
#include "model/spec.h"
#include "quant/encoding.h"
#include "quant/row_quantizer.h"

namespace warpfuse {

// residual = tokens[token] + positions[position]
struct Embed {
  TensorView tokens;
  TensorView positions;  // optional
  Encoding encoding;     // of `tokens`, whose column scales a lookup divides out again
};

// The epilogues of a Linear.

// The parts are query, key and value. Norms and rotates the heads of the first two, keeps the query
// for Attention and appends the key and the value to the cache.
struct AppendToCache {
  int layer = 0;
  Norm query_norm, key_norm;
  std::optional<int> rope;  // index into Plan::ropes
};

// hidden = act(part 0), times part 1 if there is one
struct Activate {
  Activation activation = Activation::kSilu;
};

struct AddToResidual {};

struct WriteLogits {};

using Epilogue = std::variant<AppendToCache, Activate, AddToResidual, WriteLogits>;

enum class Input : uint8_t { kResidual, kAttention, kHidden };

// epilogue(prologue(input) Wᵀ + b), where W stacks the parts. The residual, and only the residual,
// is read through a norm.
struct Linear {
  Input input = Input::kResidual;
  Norm prologue;
  std::vector<Projection> parts;
  Epilogue epilogue;
  Encoding encoding;

  // Prompt rows may quantise their inputs, after the norm. They then multiply a matrix with the
  // same codes that takes_quantized_inputs(): that of `encoding`, or else a second copy, which is
  // per channel and has the same input order and column scales.
  RowQuantizer prompt_inputs;
  std::optional<Encoding> prompt_copy;

  int inputs() const;
  int outputs() const;  // of all parts together
  bool gated() const { return std::holds_alternative<Activate>(epilogue) && parts.size() == 2; }
};

// Causal attention of each row's query over its sequence's cache.
struct Attention {
  int layer = 0;
  float scale = 1;
  int window = 0;  // as in LayerSpec
};

// The lowest position that a row at `position` attends to.
WARPFUSE_HOST_DEVICE constexpr int first_visible(int position, int window) {
  return window > 0 && position >= window ? position - window + 1 : 0;
}

// Turns logits into a RowResult, as model/sampling.h specifies.
struct Sample {};

using Stage = std::variant<Embed, Linear, Attention, Sample>;

// The last two stages are the head and Sample, and run only for rows with an Output.
// Views the spec's tensors, which must live until a back end has loaded them.
struct Plan {
  Dimensions dimensions;
  std::vector<Rope> ropes;
  std::vector<Stage> stages;
  std::vector<std::shared_ptr<const void>> storage;  // of tensors that are not the spec's

  const Embed& embed() const { return std::get<Embed>(stages.front()); }
  const Linear& head() const { return std::get<Linear>(stages[stages.size() - 2]); }
  std::span<const Stage> layers() const { return {stages.begin() + 1, stages.end() - 2}; }
  Embed& embed() { return std::get<Embed>(stages.front()); }
  Linear& head() { return std::get<Linear>(stages[stages.size() - 2]); }
  std::span<Stage> layers() { return {stages.begin() + 1, stages.end() - 2}; }

  bool tied() const { return embed().tokens.data == head().parts.front().weight.floats().data; }
};

// Every matrix is to be held in floating point, until model/recipe.h says otherwise.
Plan make_plan(const ModelSpec& spec);

// Joins lambdas into one visitor for a Stage or an Epilogue.
template <class... Lambdas>
struct Overloaded : Lambdas... {
  using Lambdas::operator()...;
};
template <class... Lambdas>
Overloaded(Lambdas...) -> Overloaded<Lambdas...>;

}  // namespace warpfuse
