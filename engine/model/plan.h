// The decoder as a flat list of fused stages: all that a back end knows of a model.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "core/math.h"
#include "model/dataflow.h"
#include "model/spec.h"
#include "quant/encoding.h"
#include "quant/row_quantizer.h"

namespace warpfuse {

// output = scale × tokens[token] + positions[position]
//
// An id past the table takes its last row: a drafter may lack the ids that pad the model's.
struct Embed {
  Matrix tokens;
  TensorView positions;  // optional
  Encoding encoding;     // of `tokens`, whose column scales a lookup divides out again
  ValueId output = 0;
  float scale = 1;
  bool borrowed = false;  // by a drafter: `tokens` is the model's table
};

// What a Linear does with y = x Wᵀ + b.
enum class Epilogue : uint8_t {
  kStore,          // output = y
  kStoreOperand,   // the same, as a ValueType::kOperand
  kAddResidual,    // output = aux + y, or as PostNorm says
  kActivate,       // output = act(y)
  kActivateGated,  // output = act(y of the first part) × y of the second
  kActivateTimes,  // output = act(y) × aux
  kAppendToCache,  // as CacheWrite says
};

// Calls `visit.operator()<kEpilogue>()`.
WARPFUSE_DISPATCH
template <class Visitor>
WARPFUSE_HOST_DEVICE decltype(auto) with_epilogue(Epilogue epilogue, Visitor visit) {
  switch (epilogue) {
    case Epilogue::kStore:
      return visit.template operator()<Epilogue::kStore>();
    case Epilogue::kStoreOperand:
      return visit.template operator()<Epilogue::kStoreOperand>();
    case Epilogue::kAddResidual:
      return visit.template operator()<Epilogue::kAddResidual>();
    case Epilogue::kActivate:
      return visit.template operator()<Epilogue::kActivate>();
    case Epilogue::kActivateGated:
      return visit.template operator()<Epilogue::kActivateGated>();
    case Epilogue::kActivateTimes:
      return visit.template operator()<Epilogue::kActivateTimes>();
    case Epilogue::kAppendToCache:
      return visit.template operator()<Epilogue::kAppendToCache>();
  }
  __builtin_unreachable();
}

WARPFUSE_HOST_DEVICE constexpr bool reads_aux(Epilogue epilogue) {
  switch (epilogue) {
    case Epilogue::kAddResidual:
    case Epilogue::kActivateTimes:
      return true;
    case Epilogue::kStore:
    case Epilogue::kStoreOperand:
    case Epilogue::kActivate:
    case Epilogue::kActivateGated:
    case Epilogue::kAppendToCache:
      return false;
  }
  __builtin_unreachable();
}

// The cache holds key / `key` and value / `value`, divided in FP32 before any rounding. Both are 1
// unless it is in FP8.
struct CacheScales {
  float key = 1;
  float value = 1;
};

// y holds consecutive ones of a layer's heads, usually all of them. Those that have a norm are
// normed, queries and keys are rotated, and keys and values join the cache. The output has the
// heads' results in the same places, but only its queries and their gates are to be read.
struct CacheWrite {
  int cache = 0;  // index into Plan::caches()
  HeadShape shape;
  int first_head = 0;
  Norm query_norm, key_norm;
  std::optional<int> rope;  // index into Plan::ropes
  CacheScales scales;
  Norm value_norm;
};

// Where there is a norm, output = (aux + norm(y)) × scale.
struct PostNorm {
  Norm norm;
  float scale = 1;
};

// Makes a Linear's matrix that of each expert that a row has chosen. The parts are those of the
// first expert, then those of the next, and so on.
//
// A gated Linear gives the hidden units of each rank in turn. One that adds to the residual reads
// those, and its y is routed_norm(r) + the shared weight × shared_norm(shared). Here r is the sum
// of weight × (x Wᵀ + b), which is added up in FP32 in the order of the ranks.
struct ChosenExperts {
  int count = 0;
  int chosen = 0;
  ValueId routing = 0;            // from a Route
  float swiglu_limit = 0;         // as in Mixture
  std::optional<ValueId> shared;  // the shared expert's result, in FP32
  Norm routed_norm, shared_norm;
};

// output = epilogue(prologue(input) Wᵀ + b), where W stacks the parts.
struct Linear {
  const char* name = "";  // for profilers
  ValueId input = 0;      // FP32 if there is a prologue, and otherwise an operand
  Norm prologue;
  std::vector<Projection> parts;
  bool tied = false;      // its one part is the embedding's table
  bool borrowed = false;  // by a drafter: its one part is the model's head
  Epilogue epilogue = Epilogue::kStore;
  Activation activation = Activation::kSilu;
  std::optional<ValueId> aux;  // an epilogue's second input, in FP32
  CacheWrite cache_write;
  PostNorm post_norm;  // of Epilogue::kAddResidual
  ValueId output = 0;

  Encoding encoding;

  // W8A8 prefill: prompt rows may quantise their inputs, after the norm. They then multiply a
  // matrix of the same type that takes_quantized_inputs(): that of `encoding`, or else a second
  // copy, which is per-channel and has the same input order and column scales.
  RowQuantizer prefill_quantizer;
  std::optional<Encoding> prefill_copy;

  std::optional<ChosenExperts> experts;  // which share `encoding`, and take no quantised inputs

  int matrices() const { return experts ? experts->count : 1; }
  std::span<const Projection> parts_of(int matrix) const;
  int inputs() const;
  int outputs() const;  // of one matrix, with all of its parts
  bool gated() const { return epilogue == Epilogue::kActivateGated; }
  bool writes_cache() const;  // one that makes only queries does not
};

// Causal attention of each row's queries over its sequence's cache.
struct Attention {
  ValueId queries = 0;  // its first heads, with any gates
  int cache = 0;
  HeadShape shape;
  float scale = 1;
  int window = 0;  // as in LayerSpec
  ValueId output = 0;
  CacheScales cache_scales;  // the key's multiplies `scale`, and the value's the output
  // Optional, [1, heads]: one more logit in each head's softmax, which is not scaled and has no
  // value.
  TensorView sinks;
  // If set, each row attends as if it were its segment's last. Segments then have at most so many
  // rows, which are generated ones and no guesses.
  int block_size = 0;
};

// The lowest position that a row at `position` attends to.
WARPFUSE_HOST_DEVICE constexpr int first_visible(int position, int window) {
  return window > 0 && position >= window ? position - window + 1 : 0;
}

// A value's columns from `first` on.
struct Columns {
  ValueId value = 0;
  int first = 0;
};

// The gated delta rule, from where each sequence's state stands. Its inputs are operands.
struct Recurrence {
  DeltaRule rule;
  Columns channels, z, b, a;
  int first_block = 0;  // of a sequence's state, which has a block for each value head of the plan
  ValueId output = 0;
};

// Chooses each row's experts. Only a back end knows how its output holds their indices, their
// weights and the shared expert's weight, for which there are 2 × chosen + 1 elements.
struct Route {
  RoutingRule rule;
  ValueId logits = 0;
  bool gates_shared = false;  // by the sigmoid of one more logit. Otherwise its weight is 1
  ValueId output = 0;
};

// output = norm(input), for an RMS norm that is no prologue.
struct Normalize {
  ValueId input = 0;
  Norm norm;
  ValueId output = 0;
};

// Turns logits into a RowResult, as model/sampling.h specifies.
struct Sample {
  ValueId logits = 0;
  float cap = 0;  // if set, each finite logit first becomes cap × tanh(logit / cap): the raw logit
  // For a drafter with another vocabulary: which logit each of the model's tokens has, or -1.
  std::vector<int32_t> logit_of;
};

inline constexpr float kAbsentLogit = -1e30F;  // of a token that has none

using Stage = std::variant<Embed, Linear, Attention, Recurrence, Route, Normalize, Sample>;

// Joins lambdas into one visitor, which does not compile unless each kind has one.
template <class... Lambdas>
struct Overloaded : Lambdas... {
  using Lambdas::operator()...;
};
template <class... Lambdas>
Overloaded(Lambdas...) -> Overloaded<Lambdas...>;

Access access_of(const Stage& stage);

// Each layer has one such stage.
inline bool mixes_rows(const Stage& stage) {
  return std::holds_alternative<Attention>(stage) || std::holds_alternative<Recurrence>(stage);
}

// Views the spec's tensors, which must live until a back end has loaded them.
struct Plan {
  Dimensions dimensions;
  std::vector<Rope> ropes;
  std::vector<Value> values;
  std::vector<Stage> stages;
  std::vector<ValueId> outputs;
  std::vector<std::shared_ptr<const void>> storage;  // of tensors that are not the spec's

  // The plans of a model's drafter. Their caches follow the model's, and share its pages.
  std::vector<Plan> drafter;
  // Plans pass values in FP32 through the rows of one buffer, the exchange. The model exports every
  // row, and a drafter those that have an Output. No stage reads an exported value.
  std::optional<ValueId> imported, exported;
  std::optional<int> max_rows;  // of a batch, if that is fewer than the model's

  ValueId add_value(int width, ValueType type);
  Norm add_identity(int width);           // as a prologue
  Dataflow dataflow() const;              // with a step for each stage
  std::vector<HeadShape> caches() const;  // with the drafter's
  int state_blocks() const;               // 0 without a Recurrence

  // No stage from this one on changes a sequence's state, so rows without an Output may be dropped.
  size_t drop_rows_from() const;

  // The rest is for a plan whose first output is logits. Its head is the Linear that writes them,
  // and its layers lie between the first Embed and the head.
  size_t head_stage() const;
  const Sample* sample() const { return std::get_if<Sample>(&stages.back()); }
  const Embed& embed() const { return std::get<Embed>(stages.front()); }
  const Linear& head() const { return std::get<Linear>(stages[head_stage()]); }
  std::span<const Stage> layers() const { return std::span(stages).subspan(1, head_stage() - 1); }
  Embed& embed() { return std::get<Embed>(stages.front()); }
  Linear& head() { return std::get<Linear>(stages[head_stage()]); }
  std::span<Stage> layers() { return std::span(stages).subspan(1, head_stage() - 1); }
};

// Calls `visit(linear)` for each Linear among some stages.
template <class Stages, class Visitor>
void for_each_linear(Stages&& stages, Visitor visit) {
  for (auto& stage : stages) {
    if (auto* linear = std::get_if<Linear>(&stage)) visit(*linear);
  }
}

// Calls `visit(plan)` for a model's plan, and then for each of its drafter's.
template <class AnyPlan, class Visitor>
void for_each_plan(AnyPlan& model, Visitor visit) {
  visit(model);
  for (auto& plan : model.drafter) visit(plan);
}

struct ExchangeShape {
  int rows = 0;
  int width = 0;  // 0 if no plan exports anything
};

ExchangeShape exchange_of(const Plan& model, int max_rows);

// Every matrix is to be held in floating point, until model/recipe.h says otherwise.
Plan make_plan(const ModelSpec& spec, size_t first_cache = 0);

// Replaces the Linear at `index` by Linears with `counts` of its parts in turn, so that each can
// have an encoding of its own.
void split_linear(Plan& plan, size_t index, std::span<const int> counts);

}  // namespace warpfuse
