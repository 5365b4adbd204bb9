#include "cuda/decode/decode.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "cuda/common/handles.h"
#include "cuda/decode/features.h"
#include "cuda/decode/shared_layout.h"

namespace warpfuse::cuda {
namespace {

constexpr int kUsualInputBytes = 64 << 10;

// The ring takes the shared memory that is left after `used` bytes.
RingShape fit_ring(size_t used, int buffer_bytes, size_t available) {
  const int offset = round_up(static_cast<int>(used), kBlockRowBytes);
  const int fitting = (static_cast<int>(available) - offset) / buffer_bytes;
  return {offset, std::min(kMaxRingBuffers, fitting), buffer_bytes};
}

unsigned for_heads(const CacheLayout& layout) {
  return layout.head_chunks > 2 ? kHeadsTo512 : layout.head_chunks > 1 ? kHeadsTo128 : 0U;
}

unsigned features_of(const EmbedOp& /*op*/) { return 0; }
unsigned features_of(const GatherOp& /*op*/) { return kInputOrder; }
unsigned features_of(const LinearOp& /*op*/) { return 0; }
unsigned features_of(const AddNormOp& /*op*/) { return kPostNorm; }
unsigned features_of(const NormHeadsOp& op) { return for_heads(op.target.layout); }
unsigned features_of(const RecurrenceOp& /*op*/) { return kRecurrence; }
unsigned features_of(const AttentionOp& op) {
  return for_heads(op.layout) | (op.layout.fp8 ? kFp8Cache : 0U) |
         (op.first_gate > 0 ? kOutputGate : 0U);
}

size_t first_set_with(unsigned needed) {
  const auto suffices = [&](unsigned features) { return (needed & ~features) == 0; };
  return std::ranges::find_if(kFeatureSets, suffices) - kFeatureSets;
}

}  // namespace

size_t feature_set_for(std::span<const Op> ops) {
  unsigned needed = 0;
  for (const Op& op : ops) visit_op(op, [&](const auto& each) { needed |= features_of(each); });
  return first_set_with(needed);
}

size_t feature_set_for(const AttentionOp& op) { return first_set_with(features_of(op)); }

DecodeKernel::DecodeKernel(const DecodeConfig& config) : ctas_(config.ctas) {
  int buffer_bytes = kPlainBufferBytes;
  int most_iterations = 0;
  int most_reused = 0;  // by a CTA with several groups of tiles
  for (const Op& op : config.ops) {
    if (op.kind != OpKind::kLinear) continue;
    const PackedMatrix& matrix = op.linear.matrix;
    buffer_bytes = std::max(buffer_bytes, buffer_bytes_for(matrix.layout));
    const int iterations = round_up(k_iterations(matrix), k_unroll(matrix.layout.type));
    most_iterations = std::max(most_iterations, iterations);
    if (matrix.tiles > kGroupTiles * ctas_) most_reused = std::max(most_reused, iterations);
  }
  const RingShape ring = fit_ring(sizeof(DecodeShared), buffer_bytes, config.shared_bytes);
  if (config.shared_bytes < kLeastSharedBytes) {
    fail<DeviceError>("the GPU gives a kernel ", config.shared_bytes,
                      " bytes of shared memory, and decode needs ", kLeastSharedBytes,
                      ". Use the device \"cpu\"");
  }
  const size_t features = feature_set_for(config.ops);
  const size_t input_end = kOneRowInputOffset + size_t{kIterationInputBytes} * most_iterations;
  const size_t least = mailbox_shared_bytes(config.fp8_cache);
  const auto form = [&](const void* kernel, RegisterSplit registers, size_t used) {
    allow_shared_memory(kernel, config.shared_bytes);
    return Launch{kernel, registers.threads(),
                  fit_ring(std::max(least, used), buffer_bytes, config.shared_bytes)};
  };
  with_barriers_ = form(sm80_batch_kernel(config.dtype, features), {}, sizeof(DecodeShared));
  with_mailboxes_.push_back(form(one_row_kernel(config.dtype, features),
                                 one_row_registers(kFeatureSets[features]), input_end));
  with_mailboxes_.back().mailboxes = config.mailboxes.front();

  // The inputs of a few rows may take half of the ring's memory if they are used again, and
  // otherwise less, since the ring is what hides the handoffs
  const int input_room = static_cast<int>(config.shared_bytes - kFewRowsInputOffset) -
                         std::max(ring.buffers / 2, kFewestRingBuffers) * buffer_bytes;
  for (int rows = 2; const Mailboxes& mailboxes : config.mailboxes.subspan(1)) {
    const int wanted = std::max(most_reused, kUsualInputBytes / rows / kIterationInputBytes);
    const int iterations = std::min(
        {most_iterations, wanted, (input_room / rows - input_row_bytes(0)) / kIterationInputBytes});
    Launch& few = with_mailboxes_.emplace_back(
        form(few_rows_kernel(config.dtype, features), kFewRowsRegisters,
             kFewRowsInputOffset + static_cast<size_t>(rows) * input_row_bytes(iterations)));
    few.input_iterations = iterations;
    few.mailboxes = mailboxes;
    rows *= 2;
  }
  if (with_mailboxes_[0].ring.buffers < kFewestRingBuffers) with_mailboxes_[0] = with_mailboxes_[1];
}

void DecodeKernel::launch_with_mailboxes(DecodeArguments& arguments, cudaStream_t stream) const {
  launch(with_mailboxes_[std::bit_width(arguments.row_count - 1U)], arguments, stream);
}

void DecodeKernel::launch_with_barriers(DecodeArguments& arguments, cudaStream_t stream) const {
  launch(with_barriers_, arguments, stream);
}

void DecodeKernel::launch(const Launch& form, DecodeArguments& arguments,
                          cudaStream_t stream) const {
  arguments.ctas = Divisor::of(ctas_);
  arguments.ring = form.ring;
  arguments.input_iterations = form.input_iterations;
  arguments.mailboxes = form.mailboxes;
  void* parameters[] = {&arguments};
  check(cudaLaunchCooperativeKernel(form.kernel, ctas_, form.threads, parameters,
                                    form.ring.offset + form.ring.buffers * form.ring.buffer_bytes,
                                    stream),
        "launching the decode kernel");
}

}  // namespace warpfuse::cuda
