// All device memory that is neither weights nor cache, and the binding of ops to it.
#pragma once

#include <span>
#include <vector>

#include "core/arena.h"
#include "cuda/decode/decode.h"
#include "cuda/runtime/lowering.h"
#include "cuda/runtime/prefill.h"
#include "cuda/sampling/sampler.h"

namespace warpfuse::cuda {

// A batch's rows that run with a launch per op are listed in memory, in this form on both sides.
struct RowLists {
  Row* rows;
  Row* head_rows;  // those with an Output
  QueryTile* tiles;

  static RowLists place(const BackendConfig& config, Arena& arena);
};

// Ops that are bound to their buffers, and the place for their copy on the device.
struct Program {
  std::vector<Op> ops;
  Op* on_device = nullptr;
};

struct Scratch {
  Workspace space;
  Program program;                     // over the planner's buffers
  std::vector<PrefillOp> prefill_ops;  // the same
  RowDrop row_drop;
  QuantizedRows quantized_rows;
  float* squares;
  void* dequantized_cache;
  std::vector<Program> one_row_programs;  // one for each set of mailboxes; none in FP32
  Mailboxes mailboxes;
  std::span<std::byte> mailbox_memory;  // all that must start out empty
  RowLists lists;
  uint64_t* arrivals;
  DrawScratch* draws;
  int vocab_pitch;
  float* biases;    // [slot][vocab_pitch]
  uint32_t* uses;   // [slot][vocab_pitch]
  uint32_t* masks;  // the same, a bit each

  const float* logits() const { return static_cast<float*>(program.ops.back().linear.output); }

  PrefillContext prefill_context(DType dtype, int multiprocessors, cudaStream_t stream) const {
    return {{multiprocessors, stream}, dtype, space, quantized_rows, squares, dequantized_cache};
  }

  // The arena's memory starts as zeros.
  static Scratch place(const LoweredPlan& plan, const BackendConfig& config, Arena& arena);
};

}  // namespace warpfuse::cuda
