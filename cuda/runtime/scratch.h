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
  Row* block_rows;  // as in Pass
  QueryTile* tiles;

  static RowLists place(int rows, Arena& arena);
};

// Ops that are bound to their buffers, and the place for their copy on the device.
struct Program {
  std::vector<Op> ops;
  Op* on_device = nullptr;
};

struct Scratch {
  Program program;               // over the planner's buffers
  std::vector<PassOp> pass_ops;  // the same
  RowDrop row_drop;
  PassContext pass;      // without its stream and multiprocessors
  int32_t* page_tables;  // as in LoweredPlan
  size_t table_entries;
  int table_pitch;
  StateTables state_tables;
  int32_t* slot_tokens;          // as in SampleArguments
  int32_t* misses;               // [step in flight][slot]
  RowBuffer imported, exported;  // either may be null
  int block_size;                // the largest of an op
  int logit_rows;                // of a pass of decode
  int splits;          // of attention: the most that the rows of a pass of decode may have together
  int mailbox_splits;  // and of one with mailboxes
  std::vector<Mailboxes> mailboxes;       // as in DecodeConfig; none in FP32
  std::vector<Program> mailbox_programs;  // one for each of their sets
  std::span<std::byte> mailbox_memory;    // all that must start out empty
  RowLists lists;
  uint64_t* arrivals;
  int vocab_pitch;
  const int32_t* logit_of;  // as in Sample; may be null
  float* mapped_logits;

  // Only the model has these.
  DrawScratch* draws;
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

  // The arena's memory starts as zeros. For a drafter, `model` is set.
  static Scratch place(const LoweredPlan& plan, const BackendConfig& config, Arena& arena,
                       const Scratch* model);
};

}  // namespace warpfuse::cuda
