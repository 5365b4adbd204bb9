// The persistent kernel that runs a range of ops in one launch. It comes in three forms with the
// same arithmetic: one_row.cu (or one_row_experts.cu), few_rows.cu and sm80_batch.cu. On sm_90a,
// wide.h replaces the last.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "cuda/common/ops.h"
#include "cuda/common/spin_limit.h"

namespace warpfuse::cuda {

// The most rows of a pass with mailboxes, and of a pass of wide decode. DecodeLimits has those of
// sm80_batch.cu.
inline constexpr int kMailboxRows = 8;
inline constexpr int kWideRows = 256;

// The ring of buffers through which weights and cached tokens are pipelined.
struct RingShape {
  int offset;  // in shared memory
  int buffers;
  int buffer_bytes;

  // It takes the shared memory that is left after `used` bytes.
  static RingShape fit(size_t used, int buffer_bytes, size_t available);

  size_t end() const { return offset + buffers * buffer_bytes; }
};

// No arithmetic gives this word: it is a NaN in every type, but not the NaN that a GPU produces.
inline constexpr uint32_t kEmptyMailbox = 0xffffffffU;

// A copy of all ops in which each has an output of its own, empty at the start of a launch.
// mailbox.cuh says why.
struct MailboxSet {
  Op* ops;
  void* words;
};

// For passes of up to some number of rows. Launches alternate between the sets, and each empties
// the other.
struct Mailboxes {
  MailboxSet sets[2];
  size_t set_bytes;
  uint64_t* starts;  // counts the CTAs that ever started, which numbers the launches
};

struct DecodeArguments {
  const Op* ops;  // in device memory. With mailboxes only the loader reads these
  int op_count;
  int row_count;
  Divisor ctas;
  RingShape ring;
  int input_iterations;  // in few_rows.cu: K iterations of each row that fit in shared memory
  Mailboxes mailboxes;
  uint64_t* arrivals;  // at sm80_batch.cu's grid barrier; never reset
  SpinLimit spin_limit;

  const int32_t* misses;  // as in rolled_back()
  Row rows[kDecodeRows];
};

struct DecodeConfig {
  DType dtype;
  std::span<const Op> ops;
  bool sm75;
  int ctas;
  size_t shared_bytes;                   // that a CTA may use
  std::span<const Mailboxes> mailboxes;  // for 1, 2, 4 and so on up to kMailboxRows rows
};

class DecodeKernel {
 public:
  explicit DecodeKernel(const DecodeConfig& config);

  // Shared memory for the rows' inputs sets the limit. With experts it is at most 1.
  int most_mailbox_rows() const { return (1 << with_mailboxes_.size()) / 2; }

  // For all ops, or all but the head.
  void launch_with_mailboxes(DecodeArguments& arguments, cudaStream_t stream) const;

  // For any range of ops without a RouteOp or an ExpertsOp.
  void launch_with_barriers(DecodeArguments& arguments, cudaStream_t stream) const;

 private:
  struct Launch {
    const void* kernel;
    int threads;
    RingShape ring;
    int input_iterations;
    Mailboxes mailboxes;
  };

  void launch(const Launch& form, DecodeArguments& arguments, cudaStream_t stream) const;

  int ctas_;
  std::vector<Launch> with_mailboxes_;  // as DecodeConfig::mailboxes
  Launch with_barriers_;
};

}  // namespace warpfuse::cuda
