#include "cpu/cpu_backend.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <vector>

#include "core/error.h"
#include "core/host_limits.h"
#include "core/host_memory.h"
#include "cpu/draft_misses.h"
#include "cpu/plan_runner.h"

namespace warpfuse::cpu {
namespace {

// The pool grows by this much at least, and leaves as much to the rest of the machine.
constexpr size_t kGrowthBytes = size_t{32} << 20;

// All that a step writes, the cache aside.
struct Scratch {
  Scratch(const Plan& model, const BackendConfig& config, Processor processor, Arena& arena)
      : sampler(model.dimensions.vocab_size, config.slots,
                std::min(processor.threads, kMaxHeadRows), processor.kernels, arena),
        draft_results(arena.allocate<RowResult>(kDecodeRows)) {
    for_each_plan(model, [&](const Plan& plan) {
      passes.emplace_back(plan, plan.max_rows.value_or(config.max_rows),
                          model.dimensions.vocab_size, arena);
    });
    const auto [rows, width] = exchange_of(model, config.max_rows);
    exchange = allocate_rows(arena, rows, width);
    for (RowResult*& step : results) step = arena.allocate<RowResult>(config.max_rows);
  }

  Sampler sampler;
  std::vector<PassScratch> passes;  // by plan
  Rows exchange;
  RowResult* draft_results;  // which nothing reads
  std::array<RowResult*, kMaxStepsInFlight> results{};
};

// The model's, and then its drafter's.
std::vector<ResidentPlan> make_plans_resident(const Plan& model, const BackendConfig& config,
                                              Arena& arena, ThreadPool* pool) {
  std::vector<ResidentPlan> plans;
  for_each_plan(model, [&](const Plan& plan) {
    plans.push_back(make_resident(plan, config, arena, pool, plans.empty() ? nullptr : &plans[0]));
  });
  return plans;
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Plan& plan, const BackendConfig& config, Processor processor)
      : memory_(backend_memory(plan, config, processor).total()),
        arena_(memory_.data(), memory_.size()),
        pool_(processor.threads),
        plans_(make_plans_resident(plan, config, arena_, &pool_)),
        page_pool_(plan, config, arena_),
        scratch_(plan, config, processor, arena_),
        misses_(config),
        state_pages_(config.state_pages),
        page_limit_(config.pages),
        pages_(config.committed_pages) {
    const SharedState shared{processor.kernels, pool_, page_pool_, scratch_.sampler,
                             scratch_.exchange};
    for_each_plan(plan, [&](const Plan& each) {
      const size_t index = runners_.size();
      runners_.emplace_back(each, plans_[index], scratch_.passes[index], shared);
    });
  }

  // The system gives a page its memory when it is first written, and kills the process if it has
  // none. So this only asks whether it has.
  int grow(int pages) override {
    if (pages <= pages_) return pages_;
    const size_t page_bytes = std::max<size_t>(page_pool_.page_bytes(), 1);
    const size_t wanted = std::max<size_t>(pages - pages_, kGrowthBytes / page_bytes);
    const size_t spare = std::max(available_host_bytes(), kGrowthBytes) - kGrowthBytes;
    pages_ += static_cast<int>(
        std::min({wanted, spare / page_bytes, static_cast<size_t>(page_limit_ - pages_)}));
    return pages_;
  }

  void open(int slot, const SamplerSettings& settings, std::span<const TokenBias> biases,
            std::span<const int32_t> prompt, std::span<const int32_t> generated) override {
    scratch_.sampler.open(slot, settings, biases, prompt, generated);
  }

  void mask(int slot, std::span<const uint32_t> allowed,
            std::span<const TokenBias> biases) override {
    scratch_.sampler.mask(slot, allowed, biases);
  }

  void submit(const Batch& given) override {
    if (submitted_ - collected_ == kMaxStepsInFlight) {
      fail<std::logic_error>(kMaxStepsInFlight, " steps are in flight already: collect one first");
    }
    const Batch batch = misses_.rolled_back(given);
    misses_.start_step();
    for (const Segment& segment : batch.segments) {
      if (state_pages_ > 0) check_state(segment);
      scratch_.sampler.set_draft(segment.slot, segment.tokens.last(segment.guesses));
    }
    const size_t step = submitted_ % kMaxStepsInFlight;
    RowResult* results = scratch_.results[step];
    runners_.front().run(batch, results);
    for (int index = 0; index < std::ssize(batch.outputs); ++index) {
      const Segment& segment = batch.segments[batch.outputs[index].segment];
      if (!ends_draft(batch, index)) continue;
      const int hits = scratch_.sampler.keep_hits(segment.slot, segment.guesses);
      results[index - segment.guesses].hits = hits;
      misses_.set(segment.slot, segment.guesses - hits);
    }
    result_counts_[step] = batch.outputs.size();
    ++submitted_;
  }

  void run_drafter(int plan, const Batch& batch) override {
    runners_[1 + plan].run(misses_.rolled_back(batch), scratch_.draft_results);
  }

  std::span<const RowResult> collect() override {
    if (collected_ == submitted_) fail<std::logic_error>("no step is in flight: submit one first");
    const size_t step = collected_++ % kMaxStepsInFlight;
    return {scratch_.results[step], result_counts_[step]};
  }

 private:
  void check_state(const Segment& segment) const {
    const int replayed = segment.position - segment.state.position;
    if (std::ssize(segment.state.pages) != state_pages_ || segment.guesses > kMaxGuesses ||
        replayed < 0 || replayed > kMaxGuesses) {
      fail<std::logic_error>("a segment at position ", segment.position, " with ", segment.guesses,
                             " guesses cannot continue a state of ", segment.state.pages.size(),
                             " pages at position ", segment.state.position);
    }
  }

  HostMemory memory_;
  Arena arena_;
  ThreadPool pool_;
  std::vector<ResidentPlan> plans_;
  PagePool page_pool_;
  Scratch scratch_;
  std::vector<PlanRunner> runners_;  // by plan
  DraftMisses misses_;
  int state_pages_;
  int page_limit_, pages_;
  size_t submitted_ = 0;
  size_t collected_ = 0;
  std::array<size_t, kMaxStepsInFlight> result_counts_{};
};

}  // namespace

MemoryUse backend_memory(const Plan& plan, const BackendConfig& config, Processor processor) {
  Arena weights;
  Arena cache;
  Arena scratch;
  make_plans_resident(plan, config, weights, nullptr);
  const PagePool pages(plan, config, cache);
  const Scratch counted(plan, config, processor, scratch);
  return {round_up(weights.used(), Arena::kAlignment), cache.used(), scratch.used()};
}

std::unique_ptr<Backend> load_backend(const Plan& plan, const BackendConfig& config,
                                      Processor processor) {
  return std::make_unique<CpuBackend>(plan, config, processor);
}

}  // namespace warpfuse::cpu
