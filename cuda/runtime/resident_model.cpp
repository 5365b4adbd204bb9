#include "cuda/runtime/resident_model.h"

#include "cuda/runtime/lowering.h"

namespace warpfuse::cuda {

MemoryUse ResidentModel::measure(const Plan& plan, const BackendConfig& config) {
  Arena weights;
  Arena cache;
  Arena scratch;
  const LoweredPlan lowered = lower(plan, config, {weights, cache, nullptr, 1});
  Scratch::place(lowered, config, scratch);
  constexpr size_t kAlignment = 1024;
  return {round_up(weights.used(), kAlignment), round_up(cache.used(), kAlignment), scratch.used()};
}

ResidentModel ResidentModel::load(const Plan& plan, const BackendConfig& config, int ctas,
                                  cudaStream_t stream) {
  const MemoryUse use = measure(plan, config);
  ResidentModel model{.memory = allocate_device(use.total())};
  auto* block = static_cast<std::byte*>(model.memory.get());
  check(cudaMemsetAsync(block, 0, use.total(), stream), "clearing GPU memory");
  Arena weights(block, use.weight_bytes);
  Arena cache(block + use.weight_bytes, use.kv_cache_bytes);
  Arena scratch(block + use.weight_bytes + use.kv_cache_bytes, use.scratch_bytes);

  Uploader uploader(config.dtype, stream, config.poll);
  const LoweredPlan lowered = lower(plan, config, {weights, cache, &uploader, ctas});
  model.scratch = Scratch::place(lowered, config, scratch);
  const auto upload = [&](const Program& program) {
    uploader.copy(program.on_device, std::as_bytes(std::span(program.ops)));
  };
  upload(model.scratch.program);
  for (const Program& program : model.scratch.one_row_programs) upload(program);
  if (const std::span<std::byte> mailboxes = model.scratch.mailbox_memory; !mailboxes.empty()) {
    check(cudaMemsetAsync(mailboxes.data(), kEmptyMailbox & 0xff, mailboxes.size(), stream),
          "clearing GPU memory");
  }
  check(cudaStreamSynchronize(stream), "loading the weights");
  return model;
}

}  // namespace warpfuse::cuda
