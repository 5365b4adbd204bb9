// All device memory that is neither weights nor cache.
#pragma once

#include <span>
#include <vector>

#include "core/arena.h"
#include "cuda/decode/decode.h"
#include "cuda/pass/pass.h"
#include "cuda/sampling/sampler.h"
#include "model/backend.h"

namespace warpfuse::cuda {

// A batch's rows that run with a launch per op are listed in memory, in this form on both sides.
struct RowLists {
  Row* rows;
  Row* head_rows;  // those with an Output
  QueryTile* tiles;

  static RowLists place(const BackendConfig& config, Arena& arena);
};

// Ops that are wired to their buffers, and the place for their copy on the device.
struct Program {
  std::vector<Op> ops;
  Op* on_device = nullptr;
};

struct Scratch {
  Workspace space;
  Program program;                     // over buffers that all layers share
  std::vector<PrefillOp> prefill_ops;  // the same
  QuantizedRows quantized_rows;
  float* squares;
  void* widened_cache;
  std::vector<Program> solo_programs;  // one for each set of mailboxes; none in FP32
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

  PrefillContext prefill_context(DType precision, int multiprocessors, cudaStream_t stream) const {
    return {{multiprocessors, stream}, precision, space, quantized_rows, squares, widened_cache};
  }

  // The arena's memory starts as zeros.
  static Scratch place(const Dimensions& dimensions, const BackendConfig& config,
                       const std::vector<PrefillOp>& ops, Arena& arena);
};

}  // namespace warpfuse::cuda
