// A mixture's stages: each row's choice of experts, and the products with those.
#pragma once

#include <span>

#include "core/arena.h"
#include "core/thread_pool.h"
#include "cpu/product_tasks.h"
#include "cpu/resident_plan.h"

namespace warpfuse::cpu {

// Rows that share one reading of their experts. Each expert gets only a few of them.
inline constexpr int kExpertPassRows = 2 * kProductRows;

// One row of a Route's output.
struct Routing {
  float* elements;
  int chosen;

  int expert(int rank) const { return static_cast<int>(elements[rank]); }
  std::span<float> weights() const { return {elements + chosen, static_cast<size_t>(chosen)}; }
  float& shared_weight() const { return *(elements + chosen + chosen); }
};

void choose_experts(const Route& stage, const float* logits, float* output);

struct ExpertScratch {
  ExpertScratch(const Plan& plan, int max_rows, Arena& arena);

  // The rows of a pass that have chosen one expert.
  struct Group {
    int rows = 0;
    int first_result = 0;
    std::byte* operands = nullptr;
  };

  Group* groups;  // by expert
  int* busy;      // the experts that have any rows
  int* places;    // [row, rank]: within that expert's group
  std::byte* operands;
  Rows normed;   // by row: the inputs or the shared expert's result, after their norm
  Rows results;  // one group after another
};

// One pass of a Linear with experts, over at most kExpertPassRows rows.
struct ExpertsStep {
  const PackedLinear& stage;
  const ChosenExperts& experts;
  const Kernels& kernels;
  const ExpertScratch& scratch;
  Rows routes, input;
  Rows shared, residual;  // where the stage has them
  Rows output;

  void run(int rows, ThreadPool& pool) const;

 private:
  std::span<const int> group_rows(int rows) const;
  void prepare(int row) const;
  void multiply(std::span<const int> busy, ThreadPool& pool) const;
  void store_hidden_units(int row) const;
  void add_to_residual(int row) const;

  Product product_of(int expert) const;
  Routing routing(int row) const { return {routes[row], experts.chosen}; }
  int& place(int row, int rank) const { return scratch.places[row * experts.chosen + rank]; }
  float* result(int row, int rank) const;
};

}  // namespace warpfuse::cpu
