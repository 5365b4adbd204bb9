#include "cuda/runtime/resident_model.h"

#include <algorithm>

#include "cuda/runtime/lowering.h"

namespace warpfuse::cuda {
namespace {

void place_plans(const Plan& model, const BackendConfig& config, LoweringTarget target,
                 ResidentModel& resident) {
  const LoweredPlan lowered = lower(model, config, target);
  resident.scratches.push_back(Scratch::place(lowered, config, target.scratch, nullptr));
  target.model = &lowered;
  for (const Plan& plan : model.drafter) {
    BackendConfig own = config;
    own.max_rows = plan.max_rows.value_or(config.max_rows);
    resident.scratches.push_back(
        Scratch::place(lower(plan, own, target), own, target.scratch, &resident.scratch()));
  }
  const auto [rows, width] = exchange_of(model, config.max_rows);
  resident.exchange =
      target.scratch.allocate<float>(size_t{1} * rows * round_up(width, kBlockColumns));
}

// Without the two arrays that grow.
MemoryUse measure_block(const Plan& plan, const BackendConfig& config, const PageLayout& page) {
  Arena weights;
  Arena scratch;
  ResidentModel counted;
  place_plans(plan, config, {weights, scratch, page, nullptr, nullptr, 1}, counted);
  constexpr size_t kAlignment = 1024;
  return {.weight_bytes = round_up(weights.used(), kAlignment), .scratch_bytes = scratch.used()};
}

size_t token_table_bytes(const Plan& plan) {
  return kTokenTables * sizeof(float) * round_up(plan.dimensions.vocab_size, kBlockColumns);
}

}  // namespace

int ResidentModel::grow(int pages, int slots) const {
  token_tables->grow(pages);  // first, since the pool may take more than it was asked for
  const int with_memory = pool->grow(pages);
  const int with_tables = token_tables->grow(with_memory);
  return with_tables == slots ? with_memory : std::min(with_memory, with_tables);
}

MemoryUse ResidentModel::measure(const Plan& plan, const BackendConfig& config) {
  const PageLayout page = PageLayout::of(plan, config);
  MemoryUse use = measure_block(plan, config, page);
  use.kv_cache_bytes = page.cache_bytes * config.pages;
  use.scratch_bytes +=
      (page.bytes - page.cache_bytes) * config.pages + token_table_bytes(plan) * config.slots;
  return use;
}

ResidentModel ResidentModel::load(const Plan& plan, const BackendConfig& config, int ctas,
                                  cudaStream_t stream) {
  const PageLayout page = PageLayout::of(plan, config);
  const MemoryUse use = measure_block(plan, config, page);
  const bool committed = config.committed_pages > 0;
  ResidentModel model{
      allocate_device(use.total()),
      std::make_unique<GrowingMemory>(page.bytes, config.pages, committed, stream),
      std::make_unique<GrowingMemory>(token_table_bytes(plan), config.slots, committed, stream)};
  auto* block = static_cast<std::byte*>(model.memory.get());
  check(cudaMemsetAsync(block, 0, use.total(), stream), "clearing GPU memory");
  Arena weights(block, use.weight_bytes);
  Arena scratch(block + use.weight_bytes, use.scratch_bytes);

  Uploader uploader(config.dtype, stream, config.poll);
  place_plans(plan, config, {weights, scratch, page, model.pool->data(), &uploader, ctas}, model);
  Scratch& own = model.scratches.front();
  own.biases = reinterpret_cast<float*>(model.token_tables->data());
  own.uses = reinterpret_cast<uint32_t*>(own.biases + own.vocab_pitch);
  const auto upload = [&](const Program& program) {
    uploader.copy(program.on_device, std::as_bytes(std::span(program.ops)));
  };
  for (const Scratch& each : model.scratches) {
    upload(each.program);
    for (const Program& program : each.mailbox_programs) upload(program);
    if (const std::span<std::byte> mailboxes = each.mailbox_memory; !mailboxes.empty()) {
      check(cudaMemsetAsync(mailboxes.data(), kEmptyMailbox & 0xff, mailboxes.size(), stream),
            "clearing GPU memory");
    }
  }
  check(cudaStreamSynchronize(stream), "loading the weights");
  return model;
}

}  // namespace warpfuse::cuda
