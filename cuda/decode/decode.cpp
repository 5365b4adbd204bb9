#include "cuda/decode/decode.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "cuda/common/handles.h"
#include "cuda/decode/features.h"
#include "cuda/decode/shared_layout.h"

namespace warpfuse::cuda {
namespace {

// The ring takes the shared memory that is left after `used` bytes.
RingShape fit_ring(size_t used, int buffer_bytes, size_t available) {
  const int offset = round_up(static_cast<int>(used), kBlockRowBytes);
  const int fitting = (static_cast<int>(available) - offset) / buffer_bytes;
  return {offset, std::min(kMaxRingBuffers, fitting), buffer_bytes};
}

}  // namespace

size_t feature_set_for(std::span<const Op> ops) {
  unsigned needed = 0;
  for (const Op& op : ops) {
    visit_op(op, Overloaded{[&](const AttentionOp& attention) {
                              needed |=
                                  attention.layout.head_chunks == 1 ? kHeadsTo64 : kHeadsTo128;
                              needed |= attention.layout.fp8 ? kFp8Cache : k16BitCache;
                            },
                            [&](const GatherOp&) { needed |= kInputOrder; }, [](const EmbedOp&) {},
                            [](const LinearOp&) {}, [](const NormHeadsOp&) {}});
  }
  const auto suffices = [&](unsigned features) { return (needed & ~features) == 0; };
  return std::ranges::find_if(kFeatureSets, suffices) - kFeatureSets;
}

DecodeKernel::DecodeKernel(const DecodeConfig& config)
    : ctas_(config.ctas), mailboxes_(config.mailboxes) {
  int buffer_bytes = kPlainBufferBytes;
  int most_iterations = 0;
  for (const Op& op : config.ops) {
    if (op.kind != OpKind::kLinear) continue;
    const PackedMatrix& matrix = op.linear.matrix;
    buffer_bytes = std::max(buffer_bytes, buffer_bytes_for(matrix.layout));
    most_iterations =
        std::max(most_iterations, round_up(k_iterations(matrix), k_unroll(matrix.layout.type)));
  }
  const RingShape ring = fit_ring(sizeof(DecodeShared), buffer_bytes, config.shared_bytes);
  if (ring.buffers < kFewestRingBuffers) {
    fail<DeviceError>("the GPU gives a kernel ", config.shared_bytes,
                      " bytes of shared memory, and decode needs ",
                      ring.offset + kFewestRingBuffers * buffer_bytes, ". Use the device \"cpu\"");
  }
  const size_t features = feature_set_for(config.ops);
  const size_t input_end = kOneRowInputOffset + size_t{kIterationInputBytes} * most_iterations;
  const RingShape one_row_ring =
      fit_ring(std::max(kOneRowSharedBytes, input_end), buffer_bytes, config.shared_bytes);
  const auto form = [&](const void* kernel, RegisterSplit registers, RingShape shape) {
    allow_shared_memory(kernel, config.shared_bytes);
    return Form{kernel, registers.threads(), shape};
  };
  if (one_row_ring.buffers >= kFewestRingBuffers) {
    one_row_ = form(one_row_kernel(config.dtype, features),
                    one_row_registers(kFeatureSets[features]), one_row_ring);
  }
  few_rows_ = form(few_rows_kernel(config.dtype, features), kFewRowsRegisters, ring);
  batch_ = form(sm80_batch_kernel(config.dtype, features), {}, ring);
}

void DecodeKernel::launch_with_mailboxes(DecodeArguments& arguments, cudaStream_t stream) const {
  const unsigned rows = std::max(arguments.row_count, one_row_ ? 1 : 2);
  arguments.mailboxes = mailboxes_[std::bit_width(rows - 1)];
  launch(one_row_ && rows == 1 ? *one_row_ : few_rows_, arguments, stream);
}

void DecodeKernel::launch_with_barriers(DecodeArguments& arguments, cudaStream_t stream) const {
  launch(batch_, arguments, stream);
}

void DecodeKernel::launch(const Form& form, DecodeArguments& arguments, cudaStream_t stream) const {
  arguments.ring = form.ring;
  void* parameters[] = {&arguments};
  check(cudaLaunchCooperativeKernel(form.kernel, ctas_, form.threads, parameters,
                                    form.ring.offset + form.ring.buffers * form.ring.buffer_bytes,
                                    stream),
        "launching the decode kernel");
}

}  // namespace warpfuse::cuda
