// The persistent kernel that walks a range of ops for up to kPassRows rows. It comes in two forms
// with the same arithmetic: solo/ has the least latency for one row, and batch/ takes any number.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "cuda/ops.h"

namespace warpfuse::cuda {

struct RingShape {
  int offset;  // in shared memory
  int slots;
  int slot_bytes;
};

// No arithmetic gives this word: it is a NaN in every type, but not the NaN that a GPU produces.
inline constexpr uint32_t kEmptyMailbox = 0xffffffffU;

// A copy of all ops, wired so that each has an output of its own, empty at the start of a launch.
struct MailboxSet {
  const Op* ops;
  void* words;
};

// Solo launches use the sets in turn, and each empties the other.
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
  Row rows[kPassRows];
};

struct DecodeConfig {
  DType precision;
  CacheLayout cache;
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
  Form solo_;
  Form one_band_;
  Form all_bands_;
};

}  // namespace warpfuse::cuda
