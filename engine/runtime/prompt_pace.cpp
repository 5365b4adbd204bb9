#include "runtime/prompt_pace.h"

#include <algorithm>

namespace warpfuse {
namespace {

constexpr double kFewestRows = 16;  // fewer take no less time, since the weights must be read
constexpr double kMostRows = 1 << 20;
constexpr int kTileRows = 128;  // of a GPU's products

// Generated rows, which a preempted request replays, each read the keys and values by themselves.
constexpr double kGeneratedAttentionCost = 32;

}  // namespace

PromptPace::PromptPace(const Plan& plan, double step_work) : step_work_(step_work) {
  for_each_linear(plan.layers(), [&](const Linear& stage) {
    const int matrices = stage.experts ? stage.experts->chosen : 1;
    row_work_ += static_cast<double>(stage.inputs()) * stage.outputs() * matrices;
  });
  for (const Stage& stage : plan.layers()) {
    if (const auto* attention = std::get_if<Attention>(&stage)) {
      const HeadShape& shape = attention->shape;
      layers_.push_back({attention->window, 2.0 * shape.heads * shape.head_size});
    }
  }
}

int PromptPace::rows_at(int position, RowKind kind) const {
  double attention = 0;
  for (const auto& [window, work] : layers_) {
    attention += work * (position - first_visible(position, window));
  }
  if (kind == RowKind::kGenerated) attention *= kGeneratedAttentionCost;
  const auto rows =
      static_cast<int>(std::clamp(step_work_ / (row_work_ + attention), kFewestRows, kMostRows));
  return rows < kTileRows ? rows : rows / kTileRows * kTileRows;
}

}  // namespace warpfuse
