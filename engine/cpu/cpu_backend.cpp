#include "cpu/cpu_backend.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "core/error.h"
#include "core/host_limits.h"
#include "core/host_memory.h"
#include "cpu/executor.h"
#include "cpu/sampler.h"

namespace warpfuse::cpu {
namespace {

// The pool grows by this much at least, and leaves as much to the rest of the machine.
constexpr size_t kGrowthBytes = size_t{32} << 20;

// All that a step writes, the cache aside.
struct Scratch {
  Scratch(const Plan& plan, const BackendConfig& config, Processor processor, Arena& arena)
      : activations(plan, config.max_rows, std::min(config.max_rows, kMaxHeadRows), arena),
        sampler(plan.dimensions.vocab_size, config.slots, std::min(processor.threads, kMaxHeadRows),
                processor.kernels, arena),
        rows(arena.allocate<Row>(config.max_rows)),
        first_rows(arena.allocate<int>(config.slots)),
        wanted_rows(arena.allocate<int>(config.max_rows)) {
    for (RowResult*& step : results) step = arena.allocate<RowResult>(config.max_rows);
  }

  Activations activations;
  Sampler sampler;
  Row* rows;
  int* first_rows;   // by slot: where its segment starts in `rows`
  int* wanted_rows;  // by output
  std::array<RowResult*, kMaxStepsInFlight> results{};
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Plan& plan, const BackendConfig& config, Processor processor)
      : memory_(backend_memory(plan, config, processor).total()),
        arena_(memory_.data(), memory_.size()),
        pool_(processor.threads),
        plan_(make_resident(plan, config, arena_, &pool_)),
        page_pool_(plan, config, arena_),
        scratch_(plan, config, processor, arena_),
        executor_(plan_, page_pool_, scratch_.activations, processor.kernels, pool_),
        kernels_(processor.kernels),
        drop_rows_from_(plan.drop_rows_from()),
        head_(plan.head_stage()),
        kept_values_(plan.dataflow().live_before(drop_rows_from_)),
        vocab_size_(plan.dimensions.vocab_size),
        max_rows_(config.max_rows),
        state_pages_(config.state_pages),
        logit_cap_(std::get<Sample>(plan.stages.back()).cap),
        page_limit_(config.pages),
        pages_(config.committed_pages) {}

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

  void submit(const Batch& batch) override {
    if (submitted_ - collected_ == kMaxStepsInFlight) {
      fail<std::logic_error>(kMaxStepsInFlight, " steps are in flight already: collect one first");
    }
    const std::span<Row> rows = flatten(batch.segments);
    const std::span<const int> wanted = wanted_rows(batch);
    const auto layers = std::span<const ResidentStage>(plan_.stages).first(head_);
    executor_.run(layers.first(drop_rows_from_), rows, batch.segments);
    executor_.keep_rows(rows, wanted, kept_values_);
    executor_.run(layers.subspan(drop_rows_from_), rows.first(wanted.size()));

    const size_t step = submitted_ % kMaxStepsInFlight;
    const auto& head = std::get<PackedLinear>(plan_.stages[head_]);
    const auto outputs = static_cast<int>(batch.outputs.size());
    for (int first = 0; first < outputs; first += kMaxHeadRows) {
      const int count = std::min(kMaxHeadRows, outputs - first);
      answer({batch.segments, batch.outputs.subspan(first, count)},
             executor_.run_head(head, {first, first + count}), scratch_.results[step] + first);
    }
    result_counts_[step] = batch.outputs.size();
    ++submitted_;
  }

  std::span<const RowResult> collect() override {
    if (collected_ == submitted_) fail<std::logic_error>("no step is in flight: submit one first");
    const size_t step = collected_++ % kMaxStepsInFlight;
    return {scratch_.results[step], result_counts_[step]};
  }

 private:
  std::span<Row> flatten(std::span<const Segment> segments) {
    int count = 0;
    for (const Segment& segment : segments) {
      if (count + std::ssize(segment.tokens) > max_rows_) {
        fail<std::logic_error>("a batch has more than the ", max_rows_, " rows reserved at load");
      }
      if (state_pages_ > 0) check_state(segment);
      scratch_.first_rows[segment.slot] = count;
      int position = segment.position;
      for (int32_t token : segment.tokens) {
        if (token == kSampledToken) token = scratch_.sampler.latest_draw(segment.slot);
        scratch_.rows[count++] = {token, position++, segment.tables.data(), segment.kind};
      }
    }
    return {scratch_.rows, scratch_.rows + count};
  }

  void check_state(const Segment& segment) const {
    const int replayed = segment.position - segment.state.position;
    if (std::ssize(segment.state.pages) != state_pages_ || segment.guesses > kMaxGuesses ||
        replayed < 0 || replayed > kMaxGuesses) {
      fail<std::logic_error>("a segment at position ", segment.position, " with ", segment.guesses,
                             " guesses cannot continue a state of ", segment.state.pages.size(),
                             " pages at position ", segment.state.position);
    }
  }

  std::span<const int> wanted_rows(const Batch& batch) {
    int* end = scratch_.wanted_rows;
    for (const Output& output : batch.outputs) {
      *end++ = scratch_.first_rows[batch.segments[output.segment].slot] + output.row;
    }
    return {scratch_.wanted_rows, end};
  }

  // Runs Sample for a batch with at most kMaxHeadRows outputs.
  void answer(const Batch& batch, Rows logits, RowResult* results) {
    const int count = static_cast<int>(batch.outputs.size());
    Sampler& sampler = scratch_.sampler;
    const int lanes = std::min(count, sampler.lanes());
    pool_.parallel_for(lanes, [&](int lane) {
      for (int index = lane; index < count; index += lanes) {
        const Output& output = batch.outputs[index];
        const Segment& segment = batch.segments[output.segment];
        if (logit_cap_ > 0) kernels_.cap_row(logit_cap_, logits[index], vocab_size_);
        if (output.logits != nullptr) {
          std::copy_n(logits[index], vocab_size_, output.logits);
        }
        results[index] =
            output.target >= 0
                ? sampler.score(logits[index], segment.slot, output.target)
                : sampler.draw(logits[index], segment.slot, segment.position + output.row, lane);
      }
    });
    for (int index = 0; index < count; ++index) {
      const Output& output = batch.outputs[index];
      if (output.target < 0)
        sampler.set_latest_draw(batch.segments[output.segment].slot, results[index].token);
    }
  }

  HostMemory memory_;
  Arena arena_;
  ThreadPool pool_;
  ResidentPlan plan_;
  PagePool page_pool_;
  Scratch scratch_;
  Executor executor_;
  const Kernels& kernels_;
  size_t drop_rows_from_, head_;      // stages
  std::vector<ValueId> kept_values_;  // whose wanted rows go on from the first of those
  int vocab_size_;
  int max_rows_;
  int state_pages_;
  float logit_cap_;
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
  make_resident(plan, config, weights, nullptr);
  const PagePool pages(plan, config, cache);
  const Scratch counted(plan, config, processor, scratch);
  return {round_up(weights.used(), Arena::kAlignment), cache.used(), scratch.used()};
}

std::unique_ptr<Backend> load_backend(const Plan& plan, const BackendConfig& config,
                                      Processor processor) {
  return std::make_unique<CpuBackend>(plan, config, processor);
}

}  // namespace warpfuse::cpu
