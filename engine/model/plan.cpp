#include "model/plan.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "core/error.h"

namespace warpfuse {
namespace {

using enum ValueType;

bool changes_state(const Stage& stage) {
  return std::visit(
      Overloaded{[](const Embed&) { return false; },
                 [](const Linear& linear) { return linear.writes_cache(); },
                 [](const Attention&) { return false; }, [](const Recurrence&) { return true; },
                 [](const Route&) { return false; }, [](const Normalize&) { return false; },
                 [](const Sample&) { return false; }},
      stage);
}

// The first keeps the whole Linear's output, since that is where Attention finds the queries.
void share_out_heads(Plan& plan, std::span<Linear> pieces) {
  int first_head = 0;
  for (Linear& piece : pieces) {
    piece.cache_write.first_head = first_head;
    if (first_head > 0) piece.output = plan.add_value(0, kOperand);
    plan.values[piece.output].width = piece.outputs();
    first_head += piece.outputs() / piece.cache_write.shape.head_size;
  }
}

void share_out_columns(Plan& plan, std::span<Linear> pieces, Recurrence& reader) {
  const ValueId whole = pieces.front().output;
  int first = 0;
  for (Linear& piece : pieces) {
    piece.output = plan.add_value(piece.outputs(), kOperand);
    for (Columns* input : {&reader.channels, &reader.z, &reader.b, &reader.a}) {
      if (input->value == whole && input->first < first + piece.outputs())
        *input = {piece.output, input->first - first};
    }
    first += piece.outputs();
  }
  plan.values[whole].width = 0;
}

// The up projection waits in FP32, so the product rounds as it does in one Linear.
void separate_gate(Plan& plan, Linear& gate, Linear& up) {
  up.epilogue = Epilogue::kStore;
  up.output = plan.add_value(up.outputs(), kFloat32);
  gate.epilogue = Epilogue::kActivateTimes;
  gate.aux = up.output;
}

}  // namespace

std::span<const Projection> Linear::parts_of(int matrix) const {
  const size_t count = parts.size() / matrices();
  return std::span(parts).subspan(matrix * count, count);
}

int Linear::inputs() const { return parts.front().weight.columns(); }

int Linear::outputs() const {
  int rows = 0;
  for (const Projection& part : parts_of(0)) rows += part.weight.rows();
  return rows;
}

bool Linear::writes_cache() const {
  if (epilogue != Epilogue::kAppendToCache) return false;
  const HeadShape& shape = cache_write.shape;
  return cache_write.first_head + outputs() / shape.head_size > shape.first_key();
}

Access access_of(const Stage& stage) {
  return std::visit(
      Overloaded{
          [](const Embed& embed) { return Access{{}, embed.output}; },
          [](const Linear& linear) {
            Access access{{linear.input}, linear.output};
            if (linear.aux) access.inputs.push_back(*linear.aux);
            if (const auto& experts = linear.experts) {
              access.inputs.push_back(experts->routing);
              if (experts->shared) access.inputs.push_back(*experts->shared);
            }
            if (linear.epilogue == Epilogue::kAddResidual) access.in_place = linear.aux;
            return access;
          },
          [](const Attention& attention) { return Access{{attention.queries}, attention.output}; },
          [](const Recurrence& step) {
            return Access{{step.channels.value, step.z.value, step.b.value, step.a.value},
                          step.output};
          },
          [](const Route& route) { return Access{{route.logits}, route.output}; },
          [](const Normalize& step) { return Access{{step.input}, step.output}; },
          [](const Sample& sample) { return Access{{sample.logits}}; }},
      stage);
}

ValueId Plan::add_value(int width, ValueType type) {
  values.push_back({width, type});
  return static_cast<ValueId>(values.size()) - 1;
}

Norm Plan::add_identity(int width) {
  const auto ones = std::make_shared<const std::vector<float>>(width, 1.0F);
  storage.push_back(ones);
  return {.kind = NormKind::kGain, .gain = TensorView::of_floats(ones->data(), 1, width)};
}

Dataflow Plan::dataflow() const {
  Dataflow dataflow{.values = values, .outputs = outputs};
  if (exported && exported != outputs.front()) dataflow.outputs.push_back(*exported);
  for (const Stage& stage : stages) dataflow.steps.push_back(access_of(stage));
  return dataflow;
}

std::vector<HeadShape> Plan::caches() const {
  std::vector<HeadShape> shapes;
  for_each_plan(*this, [&](const Plan& plan) {
    for_each_linear(plan.stages, [&](const Linear& stage) {
      if (!stage.writes_cache()) return;
      const size_t cache = stage.cache_write.cache;
      shapes.resize(std::max(shapes.size(), cache + 1));
      shapes[cache] = stage.cache_write.shape;
    });
  });
  return shapes;
}

int Plan::state_blocks() const {
  int blocks = 0;
  for (const Stage& stage : stages) {
    if (const auto* step = std::get_if<Recurrence>(&stage)) blocks += step->rule.shape.value_heads;
  }
  return blocks;
}

size_t Plan::drop_rows_from() const {
  const auto needs_every_row = [&](const Stage& stage) {
    return changes_state(stage) ||
           (exported && !drafter.empty() && access_of(stage).output == exported);
  };
  return std::find_if(stages.rbegin(), stages.rend(), needs_every_row).base() - stages.begin();
}

size_t Plan::head_stage() const {
  size_t index = stages.size() - 1;
  while (access_of(stages[index]).output != outputs.front()) --index;
  return index;
}

ExchangeShape exchange_of(const Plan& model, int max_rows) {
  ExchangeShape shape;
  for_each_plan(model, [&](const Plan& plan) {
    if (!plan.exported) return;
    shape.rows = std::max(shape.rows, plan.max_rows.value_or(max_rows));
    shape.width = plan.values[*plan.exported].width;
  });
  return shape;
}

void split_linear(Plan& plan, size_t index, std::span<const int> counts) {
  const auto place = plan.stages.begin() + static_cast<ptrdiff_t>(index);
  const Linear& whole = std::get<Linear>(*place);
  std::vector<Linear> pieces;
  auto next = whole.parts.begin();
  for (const int count : counts) {
    pieces.emplace_back(whole).parts.assign(next, next + count);
    next += count;
  }
  switch (whole.epilogue) {
    case Epilogue::kAppendToCache:
      share_out_heads(plan, pieces);
      break;
    case Epilogue::kStoreOperand:
      share_out_columns(plan, pieces, std::get<Recurrence>(place[1]));
      break;
    case Epilogue::kActivateGated:
      std::swap(pieces[0], pieces[1]);
      separate_gate(plan, pieces[1], pieces[0]);
      break;
    case Epilogue::kStore:
    case Epilogue::kAddResidual:
    case Epilogue::kActivate:
    case Epilogue::kActivateTimes:
      fail<std::logic_error>("the Linear \"", whole.name, "\" has only one part");
  }
  plan.stages.insert(plan.stages.erase(place), pieces.begin(), pieces.end());
}

}  // namespace warpfuse
