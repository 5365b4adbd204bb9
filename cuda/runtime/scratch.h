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
  Row* decode_rows;
  QueryTile* tiles;

  static RowLists place(const BackendConfig& config, Arena& arena);
};

// Ops that are bound to their buffers, and the place for their copy on the device.
struct Program {
  std::vector<Op> ops;
  Op* on_device = nullptr;
};

struct Scratch {
  Program program;                     // over the planner's buffers
  std::vector<PrefillOp> prefill_ops;  // the same
  RowDrop row_drop;
  PassContext pass;      // but for where it runs
  int32_t* page_tables;  // as in LoweredPlan
  size_t table_entries;
  int table_pitch;
  StateTables state_tables;
  int32_t* sampled_tokens;  // [slot]
  int logit_rows;
  int splits;          // of attention: the most that the rows of a pass of decode may have together
  int mailbox_splits;  // and of one with mailboxes
  std::vector<Mailboxes> mailboxes;       // as in DecodeConfig; none in FP32
  std::vector<Program> mailbox_programs;  // one for each of their sets
  std::span<std::byte> mailbox_memory;    // all that must start out empty
  RowLists lists;
  uint64_t* arrivals;
  DrawScratch* draws;
  int vocab_pitch;
  float* biases;  // these three as in SampleArguments
  uint32_t* uses;
  uint32_t* masks;

  float* logits() const { return static_cast<float*>(program.ops.back().linear.output); }

  PassContext pass_context(int multiprocessors, cudaStream_t stream) const {
    PassContext context = pass;
    context.multiprocessors = multiprocessors;
    context.stream = stream;
    return context;
  }

  // The arena's memory starts as zeros.
  static Scratch place(const LoweredPlan& plan, const BackendConfig& config, Arena& arena);
};

}  // namespace warpfuse::cuda
