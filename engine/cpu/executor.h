// Runs a plan's stages, all but Sample.
#pragma once

#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "core/arena.h"
#include "core/thread_pool.h"
#include "cpu/attention.h"
#include "cpu/experts.h"
#include "cpu/page_pool.h"
#include "cpu/resident_plan.h"

namespace warpfuse::cpu {

// Rows of logits held at once.
inline constexpr int kMaxHeadRows = 32;

// The plan's values, in FP32, and the stages' scratch.
struct Activations {
  // The plan's outputs get `output_rows`, and its other values `rows`.
  Activations(const Plan& plan, int rows, int output_rows, Arena& arena);

  std::vector<Rows> values;

  // Of the rows in one pass over a matrix.
  Rows normed;
  Rows gathered;  // the inputs of a Linear that takes them in an order of its own
  Rows branch;    // the results of a Linear that has a post-norm
  std::byte* operands;
  WeightedSum* splits;
  ExpertScratch experts;
};

class Executor {
 public:
  Executor(const ResidentPlan& plan, const PagePool& pages, const Activations& activations,
           const Kernels& kernels, ThreadPool& pool);

  // Only a Recurrence needs the segments, whose rows `rows` must be.
  void run(std::span<const ResidentStage> stages, std::span<const Row> rows,
           std::span<const Segment> segments = {});

  // Moves the `wanted` rows, in ascending order, to the front of `rows` and of some values.
  void keep_rows(std::span<Row> rows, std::span<const int> wanted, std::span<const ValueId> values);

  // The logits of at most kMaxHeadRows rows.
  Rows run_head(const PackedLinear& head, Range rows);

  // Sees the rows that each Linear has multiplied, after their norm. The inputs of the experts'
  // second Linear are the hidden units of each rank in turn.
  using Observer = std::function<void(const PackedLinear& stage, Rows inputs, int count)>;
  void observe(Observer observer) { observer_ = std::move(observer); }

 private:
  void run(const PackedEmbed& stage, std::span<const Row> rows);
  void run(const PackedLinear& stage, std::span<const Row> rows);
  void run(const Attention& stage, std::span<const Row> rows);
  void run(const PackedRecurrence& stage, std::span<const Segment> segments);
  void run(const Route& stage, std::span<const Row> rows);
  void run(const Normalize& stage, std::span<const Row> rows);
  void run_experts(const PackedLinear& stage, const ChosenExperts& experts, int rows);

  // These take one pass's rows of the batch.
  void multiply(const PackedLinear& stage, bool quantized, Range rows, Rows output);
  void add_normed_branch(const PackedLinear& stage, Range rows);
  void append_to_cache(const PackedLinear& stage, std::span<const Row> rows, Rows heads);

  Rows value(ValueId id) const { return activations_.values[id]; }
  Rows value(Columns columns) const { return value(columns.value).from(0, columns.first); }

  const ResidentPlan& plan_;
  const PagePool& pages_;
  const Activations& activations_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  Observer observer_;
};

}  // namespace warpfuse::cpu
