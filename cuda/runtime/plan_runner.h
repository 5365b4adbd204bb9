// Turns a Batch into one plan's launches, from its tokens to its draws.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cuda/runtime/decoder.h"
#include "cuda/runtime/slots.h"
#include "cuda/runtime/state_writes.h"

namespace warpfuse::cuda {

// What a model and its drafter have in common.
struct SharedState {
  const CudaOptions& options;
  cudaStream_t stream;
  const Slots& slots;
  SampleArguments sample;  // but for the logits and the results
  float* exchange;
};

class PlanRunner {
 public:
  PlanRunner(const Plan& plan, const Scratch& scratch, const SharedState& shared);
  PlanRunner(const PlanRunner&) = delete;
  PlanRunner& operator=(const PlanRunner&) = delete;

  // The most that run() takes of `staging`.
  static size_t staging_bytes(const BackendConfig& config);

  void open(int slot) { state_writes_.open(slot); }

  // Both `staging` and `results`, which has room for each output, are pinned. `misses` are
  // those of the batch's Rollback, or null.
  void run(const Batch& batch, const int32_t* misses, Arena& staging, RowResult* results);

 private:
  std::span<const PassOp> ops() const { return scratch_.pass_ops; }
  bool decodes(const Segment& segment) const {
    return decoder_ && segment.kind == RowKind::kGenerated;
  }

  const int32_t* misses() const { return shared_.sample.misses; }

  void run_decode(const Batch& batch, const RowLists& staged);
  void run_prefill(const Batch& batch, const RowLists& staged);
  void run_head(std::span<const Row> rows);
  void add_row(int index, const Segment& segment, int offset);
  void add_draw(const Batch& batch, int index, int logits_row);
  void import_rows();
  void export_rows();
  void sample(const Batch& batch);

  const Scratch& scratch_;
  SharedState shared_;
  PassContext context_;
  std::optional<Decoder> decoder_;        // none in FP32, where every row takes prefill
  const std::optional<float> logit_cap_;  // unset without a Sample
  const bool exports_every_row_;
  StateWrites state_writes_;

  const int32_t* exchange_misses_ = nullptr;  // of the batch

  // Of the pass that is being collected.
  std::vector<Draw> draws_;
  std::span<RowCopy> imports_, exports_;
};

}  // namespace warpfuse::cuda
