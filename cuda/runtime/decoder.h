// Running generated rows, and the head of any row, on the kernel that suits their number. All give
// the same bits.
#pragma once

#include <span>

#include "cuda/runtime/cuda_device.h"
#include "cuda/runtime/scratch.h"

namespace warpfuse::cuda {

class Decoder {
 public:
  Decoder(const Scratch& scratch, const PassContext& context, const CudaOptions& options,
          SpinLimit spin_limit);

  // Of one pass, which reads the weights once.
  int most_rows() const;

  // Adds `row` to the rows of a pass, unless that is full. `rows` is pinned memory with room to
  // grow, and lasts as long as the step.
  bool add(std::span<Row>& rows, Row row) const;

  // As in rolled_back(), for the rows of all later passes.
  void roll_back_by(const int32_t* misses) { arguments_.misses = misses; }

  // For rows that add() has collected. Without the head it only fills the cache and the states.
  // `block_rows` is pinned room for as many.
  void run_model(std::span<const Row> rows, Row* block_rows, bool with_head);

  void run_head(std::span<const Row> rows);

 private:
  int splits_through(const Row& row) const;
  void set_rows(std::span<const Row> rows);
  void run_ops(std::span<const Row> rows, std::span<const Row> block_rows, int first_op,
               int end_op);

  const Scratch& scratch_;
  const PassContext& context_;
  const bool launch_per_stage_;
  const int head_index_;
  const int most_fresh_;  // rows of one sequence in a pass
  const DecodeKernel kernel_;
  DecodeArguments arguments_;
};

}  // namespace warpfuse::cuda
