#include "cpu/experts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace warpfuse::cpu {
namespace {

// The first `chosen` are in the order of their ranks. A NaN comes last.
std::array<int, kMaxExperts> rank_experts(std::span<const float> logits, int chosen) {
  std::array<int, kMaxExperts> experts{};
  const auto all = std::span(experts).first(logits.size());
  std::iota(all.begin(), all.end(), 0);
  std::ranges::partial_sort(all, all.begin() + chosen, {}, [&](int expert) {
    return std::pair(std::isnan(logits[expert]) ? INFINITY : -logits[expert], expert);
  });
  return experts;
}

}  // namespace

void choose_experts(const Route& stage, const float* logits, float* output) {
  const auto& [count, chosen, renormalizes, scales] = stage.rule;
  const std::span<const float> all(logits, count);
  const std::array<int, kMaxExperts> ranked = rank_experts(all, chosen);
  const auto share = [&](int rank) { return std::exp(logits[ranked[rank]] - logits[ranked[0]]); };

  double total = std::ranges::any_of(all, [](float logit) { return std::isnan(logit); }) ? NAN : 0;
  for (int rank = 0; rank < (renormalizes ? chosen : count); ++rank) total += share(rank);

  const Routing routing{output, chosen};
  for (int rank = 0; rank < chosen; ++rank) {
    const float scale = scales ? scales.at(0, ranked[rank]) : 1;
    output[rank] = static_cast<float>(ranked[rank]);
    routing.weights()[rank] = static_cast<float>(share(rank) / total * scale);
  }
  routing.shared_weight() = stage.gates_shared ? 1 / (1 + std::exp(-logits[count])) : 1;
}

ExpertScratch::ExpertScratch(const Plan& plan, int max_rows, Arena& arena) {
  const int rows = std::min(max_rows, kExpertPassRows);
  int count = 0;
  int choices = 0;
  int inputs = 0;
  int outputs = 0;
  for_each_linear(plan.stages, [&](const Linear& stage) {
    if (!stage.experts) return;
    count = std::max(count, stage.experts->count);
    choices = std::max(choices, stage.experts->chosen * rows);
    inputs = std::max(inputs, stage.inputs());
    outputs = std::max(outputs, stage.gated() ? stage.outputs() / 2 : stage.outputs());
  });
  groups = arena.allocate<Group>(count);
  busy = arena.allocate<int>(count);
  places = arena.allocate<int>(choices);
  // Each group may end in a tile that has one row.
  const int spare_rows = std::min(count, choices) * (kMaxTileRows - 1);
  operands = arena.allocate<std::byte>(operand_bytes(choices + spare_rows, inputs));
  normed = allocate_rows(arena, std::min(rows, choices), std::max(inputs, outputs));
  results = allocate_rows(arena, choices, outputs);
}

void ExpertsStep::run(int rows, ThreadPool& pool) const {
  const std::span<const int> busy = group_rows(rows);
  pool.parallel_for(rows, [&](int row) { prepare(row); });
  multiply(busy, pool);
  pool.parallel_for(rows, [&](int row) {
    stage.epilogue == Epilogue::kAddResidual ? add_to_residual(row) : store_hidden_units(row);
  });
}

// Returns the experts that have any rows.
std::span<const int> ExpertsStep::group_rows(int rows) const {
  std::fill_n(scratch.groups, experts.count, ExpertScratch::Group{});
  for (int row = 0; row < rows; ++row) {
    for (int rank = 0; rank < experts.chosen; ++rank)
      place(row, rank) = scratch.groups[routing(row).expert(rank)].rows++;
  }
  int* busy = scratch.busy;
  int results = 0;
  std::byte* operands = scratch.operands;
  for (int expert = 0; expert < experts.count; ++expert) {
    ExpertScratch::Group& group = scratch.groups[expert];
    if (group.rows == 0) continue;
    *busy++ = expert;
    group = {group.rows, results, operands};
    results += group.rows;
    operands += operand_bytes(group.rows, stage.matrix.columns);
  }
  return {scratch.busy, busy};
}

// Behind a norm all ranks have the same inputs. Otherwise each has its own hidden units.
void ExpertsStep::prepare(int row) const {
  const int width = stage.matrix.columns;
  if (stage.prologue) kernels.normalize(stage.prologue, input[row], scratch.normed[row], width);
  for (int rank = 0; rank < experts.chosen; ++rank) {
    kernels.prepare(product_of(routing(row).expert(rank)), place(row, rank),
                    stage.prologue ? scratch.normed[row] : input.from(row, rank * width).data);
  }
}

// One loop has the panels of all experts, so that even a single row keeps every thread busy.
void ExpertsStep::multiply(std::span<const int> busy, ThreadPool& pool) const {
  const auto count = static_cast<int>(busy.size());
  const int panels = stage.matrix.panels();
  const int tasks = ceil_div(panels, panels_per_task(stage.matrix, pool.threads(), count));
  pool.parallel_for(count * tasks, [&](int task) {
    const int piece = task % tasks;
    kernels.multiply(product_of(busy[task / tasks]),
                     {piece * panels / tasks, (piece + 1) * panels / tasks});
  });
}

void ExpertsStep::store_hidden_units(int row) const {
  float* units = output[row];
  for (int rank = 0; rank < experts.chosen; ++rank)
    units = std::copy_n(result(row, rank), stage.expert_outputs, units);
}

// The branch is summed in the place of the first rank's result.
void ExpertsStep::add_to_residual(int row) const {
  const int width = stage.expert_outputs;
  const std::span<float> branch(result(row, 0), width);
  const auto add = [&](float weight, const float* values) {
    for (float& sum : branch) sum += weight * *values++;
  };
  const auto after = [&](const Norm& norm, float* x, float* y) {
    if (norm) kernels.normalize(norm, x, y, width);
    return norm ? y : x;
  };

  const std::span<const float> weights = routing(row).weights();
  for (float& sum : branch) sum *= weights[0];
  for (int rank = 1; rank < experts.chosen; ++rank) add(weights[rank], result(row, rank));
  after(experts.routed_norm, branch.data(), branch.data());
  if (experts.shared)
    add(routing(row).shared_weight(), after(experts.shared_norm, shared[row], scratch.normed[row]));
  after(stage.post_norm.norm, branch.data(), branch.data());

  const float scale = stage.post_norm.norm ? stage.post_norm.scale : 1;
  std::transform(branch.begin(), branch.end(), residual[row], output[row],
                 [scale](float added, float before) { return (before + added) * scale; });
}

Product ExpertsStep::product_of(int expert) const {
  const ExpertScratch::Group& group = scratch.groups[expert];
  PackedMatrix matrix = stage.matrix;
  matrix.data += expert * matrix.bytes();
  return {.matrix = matrix,
          .bias = stage.bias + expert * stage.expert_bias_stride,
          .exact = matrix.dtype == DType::kF32,
          .rows = group.rows,
          .operands = group.operands,
          .epilogue = stage.epilogue == Epilogue::kAddResidual ? Epilogue::kStore : stage.epilogue,
          .activation = stage.activation,
          .swiglu_limit = experts.swiglu_limit,
          .y = scratch.results.from(group.first_result)};
}

float* ExpertsStep::result(int row, int rank) const {
  return scratch.results[scratch.groups[routing(row).expert(rank)].first_result + place(row, rank)];
}

}  // namespace warpfuse::cpu
