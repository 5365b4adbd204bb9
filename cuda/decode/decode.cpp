#include "cuda/decode/decode.h"

#include <algorithm>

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

DecodeKernel::DecodeKernel(const DecodeConfig& config) : ctas_(config.ctas) {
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
  one_row_ = {one_row_kernel(config.dtype, features),
              one_row_registers(kFeatureSets[features]).threads(),
              fit_ring(std::max(kOneRowSharedBytes, input_end), buffer_bytes, config.shared_bytes)};
  narrow_batch_ = {batch_kernel(config.dtype, features, kMmaRows), kBatchRegisters.threads(), ring};
  wide_batch_ = {batch_kernel(config.dtype, features, kDecodeRows), kBatchRegisters.threads(),
                 ring};
  if (one_row_.ring.buffers < kFewestRingBuffers) one_row_ = narrow_batch_;
  for (const Form& form : {one_row_, narrow_batch_, wide_batch_}) {
    allow_shared_memory(form.kernel, config.shared_bytes);
  }
}

void DecodeKernel::launch(DecodeArguments& arguments, bool whole_model, cudaStream_t stream) const {
  const Form& batch = arguments.row_count <= kMmaRows ? narrow_batch_ : wide_batch_;
  const Form& form = arguments.row_count == 1 && whole_model ? one_row_ : batch;
  arguments.ring = form.ring;
  void* parameters[] = {&arguments};
  check(cudaLaunchCooperativeKernel(form.kernel, ctas_, form.threads, parameters,
                                    form.ring.offset + form.ring.buffers * form.ring.buffer_bytes,
                                    stream),
        "launching the decode kernel");
}

}  // namespace warpfuse::cuda
