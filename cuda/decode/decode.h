// The persistent kernel that runs a range of ops for up to kDecodeRows rows. It comes in two forms
// with the same arithmetic: one_row.cu has the least latency, and batch.cu takes any number.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "cuda/common/ops.h"

namespace warpfuse::cuda {

// The ring of buffers through which weights and cached tokens are pipelined.
struct RingShape {
  int offset;  // in shared memory
  int buffers;
  int buffer_bytes;
};

// No arithmetic gives this word: it is a NaN in every type, but not the NaN that a GPU produces.
inline constexpr uint32_t kEmptyMailbox = 0xffffffffU;

// A copy of all ops in which each has an output of its own, empty at the start of a launch.
// mailbox.cuh says why.
struct MailboxSet {
  const Op* ops;
  void* words;
};

// One-row launches alternate between the sets, and each empties the other.
struct Mailboxes {
  MailboxSet sets[2];
  size_t set_bytes;
  uint64_t* starts;  // of CTAs: only grows, and ends a launch a multiple of the grid
};

struct DecodeArguments {
  const Op* ops;  // in device memory
  int op_count;
  int row_count;
  RingShape ring;
  Mailboxes mailboxes;
  uint64_t* arrivals;  // at the grid barrier: counts like Mailboxes::starts
  SpinLimit spin_limit;
  Workspace space;
  Row rows[kDecodeRows];
};

struct DecodeConfig {
  DType dtype;
  std::span<const Op> ops;
  int ctas;
  size_t shared_bytes;  // that a CTA may use
};

class DecodeKernel {
 public:
  explicit DecodeKernel(const DecodeConfig& config);

  // `whole_model` says that the ops are all of them, or all but the head.
  void launch(DecodeArguments& arguments, bool whole_model, cudaStream_t stream) const;

 private:
  struct Form {
    const void* kernel;
    int threads;
    RingShape ring;
  };

  int ctas_;
  Form one_row_;
  Form narrow_batch_;  // of one MMA's rows
  Form wide_batch_;
};

}  // namespace warpfuse::cuda
