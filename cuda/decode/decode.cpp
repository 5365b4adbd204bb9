#include "cuda/decode/decode.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "cuda/common/handles.h"
#include "cuda/common/limits.h"
#include "cuda/decode/features.h"
#include "cuda/decode/shared_layout.h"

namespace warpfuse::cuda {
namespace {

// Of shared memory, for the inputs of a few rows, unless a CTA uses them more than once.
constexpr int kUsualInputBytes = 64 << 10;

unsigned for_weights(const PackedMatrix& matrix) {
  return is_stored_type(matrix.layout.type) ? kStoredTypes : 0U;
}

unsigned for_experts(const PackedMatrix& matrix) {
  return kExperts | (matrix.layout.has_subscales() ? kStoredTypes : 0U);
}

unsigned for_heads(const CacheLayout& layout) {
  return layout.head_chunks > 2 ? kHeadsTo512 : layout.head_chunks > 1 ? kHeadsTo128 : 0U;
}

// What a plan's matrices need of shared memory.
struct MatrixNeeds {
  int buffer_bytes = kPlainBufferBytes;  // of the ring
  int input_iterations = 0;              // K iterations of the longest input
  int reused_iterations = 0;  // of the longest that a CTA uses for several groups of tiles
};

MatrixNeeds needs_of(std::span<const Op> ops, int ctas) {
  MatrixNeeds needs;
  const auto add = [&](const PackedMatrix& matrix, int iterations) {
    needs.buffer_bytes = std::max(needs.buffer_bytes, buffer_bytes_for(matrix.layout));
    needs.input_iterations = std::max(needs.input_iterations, iterations);
  };
  for (const Op& op : ops) {
    if (op.kind == OpKind::kExperts) {
      const ExpertsOp& experts = op.experts;
      const int blocks = experts.matrix.blocks * (experts.gated ? 1 : experts.chosen.value);
      add(experts.matrix, ceil_div(blocks + kMostPieceBlocks, kWorkerWarps));
    } else if (op.kind == OpKind::kLinear) {
      const PackedMatrix& matrix = op.linear.matrix;
      const int iterations = round_up(k_iterations(matrix), k_unroll(matrix.layout.type));
      add(matrix, iterations);
      if (matrix.tiles > kGroupTiles * ctas)
        needs.reused_iterations = std::max(needs.reused_iterations, iterations);
    }
  }
  return needs;
}

}  // namespace

RingShape RingShape::fit(size_t used, int buffer_bytes, size_t available) {
  const int offset = round_up(static_cast<int>(used), kBlockRowBytes);
  const int fitting = (static_cast<int>(available) - offset) / buffer_bytes;
  return {offset, std::min(kMaxRingBuffers, fitting), buffer_bytes};
}

unsigned features_of(const AttentionOp& op) {
  return for_heads(op.layout) | (op.layout.fp8 ? kFp8Cache : 0U) |
         (op.first_gate > 0 ? kOutputGate : 0U) | (op.sinks != nullptr ? kSinks : 0U);
}

unsigned features_of(std::span<const Op> ops) {
  unsigned needed = 0;
  for (const Op& op : ops) {
    visit_op(op,
             Overloaded{[&](const AttentionOp& each) { needed |= features_of(each); },
                        [&](const NormHeadsOp& each) { needed |= for_heads(each.target.layout); },
                        [&](const GatherOp&) { needed |= kInputOrder; },
                        [&](const AddNormOp&) { needed |= kPostNorm; },
                        [&](const RecurrenceOp&) { needed |= kRecurrence; },
                        [&](const ExpertsOp& each) { needed |= for_experts(each.matrix); },
                        [&](const LinearOp& each) { needed |= for_weights(each.matrix); },
                        [&](const EmbedOp& each) { needed |= for_weights(each.tokens); },
                        [](const RouteOp&) {}});
  }
  return needed;
}

DecodeKernel::DecodeKernel(const DecodeConfig& config) : ctas_(config.ctas) {
  if (const size_t needed = DecodeLimits::of(config.sm75).shared_bytes;
      config.shared_bytes < needed) {
    fail<DeviceError>("the GPU gives a kernel ", config.shared_bytes,
                      " bytes of shared memory, and decode needs ", needed,
                      ". Use the device \"cpu\"");
  }
  const MatrixNeeds needs = needs_of(config.ops, ctas_);
  const unsigned features = features_of(config.ops);
  const bool has_experts = (features & kExperts) != 0;
  const bool fp8_cache = (features & kFp8Cache) != 0;
  const size_t input_end =
      kOneRowInputOffset + size_t{kIterationInputBytes} * needs.input_iterations;
  const size_t least = config.sm75 ? SharedLayout<true>::mailbox_bytes(fp8_cache)
                                   : SharedLayout<false>::mailbox_bytes(fp8_cache);
  const auto launch_of = [&](KernelForm form, size_t used, Mailboxes mailboxes = {}) {
    allow_shared_memory(form.kernel, config.shared_bytes);
    resident_ctas(form.kernel, form.threads, config.shared_bytes);  // throws if none fits
    return Launch{form.kernel, form.threads,
                  RingShape::fit(std::max(least, used), needs.buffer_bytes, config.shared_bytes), 0,
                  mailboxes};
  };
  with_barriers_ = launch_of(
      sm80_batch_kernel(config.dtype, features & ~kExperts),
      config.sm75 ? SharedLayout<true>::batch_bytes() : SharedLayout<false>::batch_bytes());

  const Launch one_row =
      launch_of((has_experts ? one_row_experts_kernel : one_row_kernel)(config.dtype, features),
                input_end, config.mailboxes.front());
  if (one_row.ring.buffers >= kFewestRingBuffers) with_mailboxes_.push_back(one_row);
  if (has_experts) return;

  // The inputs of a few rows may take half of the ring's memory if they are used again, and
  // otherwise less, since the ring is what hides the handoffs. This form also takes one row that is
  // too wide for its own
  const int input_room =
      static_cast<int>(config.shared_bytes - kFewRowsInputOffset) -
      std::max(with_barriers_.ring.buffers / 2, kFewestRingBuffers) * needs.buffer_bytes;
  for (size_t index = with_mailboxes_.size(); index < config.mailboxes.size(); ++index) {
    const int rows = 1 << index;
    const int wanted =
        std::max(needs.reused_iterations, kUsualInputBytes / rows / kIterationInputBytes);
    const int iterations =
        std::min({needs.input_iterations, wanted,
                  (input_room / rows - input_row_bytes(0)) / kIterationInputBytes});
    if (iterations < std::min(needs.input_iterations, k_unroll(QuantType::kInt4))) return;
    // The mailboxes for one row have no place for a normed input, so it takes those for two
    with_mailboxes_.push_back(
        launch_of(few_rows_kernel(config.dtype, features),
                  kFewRowsInputOffset + static_cast<size_t>(rows) * input_row_bytes(iterations),
                  config.mailboxes[std::max<size_t>(index, 1)]));
    with_mailboxes_.back().input_iterations = iterations;
  }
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
  check(cudaLaunchCooperativeKernel(form.kernel, ctas_, form.threads, parameters, form.ring.end(),
                                    stream),
        "launching the decode kernel");
}

}  // namespace warpfuse::cuda
