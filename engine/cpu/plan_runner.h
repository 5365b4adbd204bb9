// One plan's forward pass over a batch, from its tokens to its draws.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cpu/executor.h"
#include "cpu/sampler.h"

namespace warpfuse::cpu {

// What a model and its drafter have in common.
struct SharedState {
  const Kernels& kernels;
  ThreadPool& pool;
  const PagePool& pages;
  Sampler& sampler;
  Rows exchange;
};

// All that a plan's pass writes for itself.
struct PassScratch {
  PassScratch(const Plan& plan, int max_rows, int vocab_size, Arena& arena);

  std::span<Row> rows;
  Activations activations;
  int* first_rows;     // by segment: where it starts in `rows`
  int* wanted_rows;    // by output
  Rows mapped_logits;  // where the Sample has a `logit_of`
};

class PlanRunner {
 public:
  PlanRunner(const Plan& plan, const ResidentPlan& resident, const PassScratch& scratch,
             const SharedState& shared);

  // `results` has room for each output.
  void run(const Batch& batch, RowResult* results);

 private:
  std::span<Row> flatten(std::span<const Segment> segments);
  std::span<const int> wanted_rows(const Batch& batch);
  void import_rows(std::span<const Segment> segments, ValueId value);
  void export_rows(std::span<const Segment> segments, ValueId value);
  void export_outputs(const Batch& batch, ValueId value);
  const float* model_logits(float* logits, int row);
  void answer(const Batch& batch, Rows logits, RowResult* results);

  Rows value(ValueId id) const { return scratch_.activations.values[id]; }

  const ResidentPlan& plan_;
  const PassScratch& scratch_;
  const SharedState shared_;
  Executor executor_;
  const size_t drop_rows_from_, head_;      // stages
  const std::vector<ValueId> kept_values_;  // whose wanted rows go on from the first of those
  const std::optional<ValueId> imported_, exported_;
  const bool exports_every_row_;
  const std::optional<Sample> sample_;
};

}  // namespace warpfuse::cpu
