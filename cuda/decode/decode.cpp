#include "cuda/decode/decode.h"

#include <algorithm>

#include "core/error.h"
#include "cuda/decode/kernels.h"
#include "cuda/decode/shared_layout.h"
#include "cuda/handles.h"

namespace warpfuse::cuda {
namespace {

// The ring takes the shared memory that is left after `used` bytes.
RingShape fit_ring(size_t used, int slot_bytes, size_t available) {
  const int offset = round_up(static_cast<int>(used), kLineBytes);
  const int slots = std::min(kMaxRingSlots, (static_cast<int>(available) - offset) / slot_bytes);
  return {offset, slots, slot_bytes};
}

}  // namespace

DecodeKernel::DecodeKernel(const DecodeConfig& config) : ctas_(config.ctas) {
  int slot_bytes = kPlainSlotBytes;
  int most_rounds = 0;
  for (const Op& op : config.ops) {
    if (op.kind != OpKind::kLinear) continue;
    const PackedMatrix& matrix = op.linear.matrix;
    slot_bytes = std::max(slot_bytes, slot_bytes_for(matrix.layout));
    most_rounds =
        std::max(most_rounds, round_up(rounds_of(matrix), rounds_per_turn(matrix.layout.codes)));
  }
  const RingShape ring = fit_ring(sizeof(DecodeShared), slot_bytes, config.shared_bytes);
  if (ring.slots < kFewestRingSlots) {
    fail<DeviceError>("the GPU gives a kernel ", config.shared_bytes,
                      " bytes of shared memory, and decode needs ",
                      ring.offset + kFewestRingSlots * slot_bytes, ". Use the device \"cpu\"");
  }
  const size_t solo_bytes = kSoloInputOffset + size_t{kWorkerWarps} * kLineBytes * most_rounds;
  solo_ = {solo_kernel(config.precision, config.cache), kSoloThreads,
           fit_ring(std::max(kSoloSharedBytes, solo_bytes), slot_bytes, config.shared_bytes)};
  one_band_ = {batch_kernel(config.precision, config.cache.slabs, kBandRows), kBatchThreads, ring};
  all_bands_ = {batch_kernel(config.precision, config.cache.slabs, kPassRows), kBatchThreads, ring};
  if (solo_.ring.slots < kFewestRingSlots) solo_ = one_band_;
  for (const Form& form : {solo_, one_band_, all_bands_}) {
    allow_shared_memory(form.kernel, config.shared_bytes);
  }
}

void DecodeKernel::launch(DecodeArguments& arguments, bool whole_model, cudaStream_t stream) const {
  const Form& batch = arguments.row_count <= kBandRows ? one_band_ : all_bands_;
  const Form& form = arguments.row_count == 1 && whole_model ? solo_ : batch;
  arguments.ring = form.ring;
  void* parameters[] = {&arguments};
  check(cudaLaunchCooperativeKernel(form.kernel, ctas_, form.threads, parameters,
                                    form.ring.offset + form.ring.slots * form.ring.slot_bytes,
                                    stream),
        "launching the decode kernel");
}

}  // namespace warpfuse::cuda
