#include "cuda/runtime/backend.h"

#include <array>
#include <deque>
#include <optional>

#include "cuda/runtime/plan_runner.h"
#include "cuda/runtime/resident_model.h"
#include "cuda/runtime/staging.h"

namespace warpfuse::cuda {
namespace {

// A step in flight.
struct Step {
  PinnedMemory results;
  Event done = make_event();
  size_t result_count = 0;

  explicit Step(int rows) : results(allocate_pinned(rows * sizeof(RowResult))) {}

  RowResult* first_result() const { return static_cast<RowResult*>(results.get()); }
};

// Beside its rows, a batch may bring every page table, and a draft for each slot.
size_t batch_bytes(const BackendConfig& config, const Scratch& scratch) {
  return PlanRunner::staging_bytes(config) + scratch.table_entries * sizeof(int32_t) +
         config.slots * (kMaxDraftTokens * sizeof(int32_t) + sizeof(VerifiedDraft)) +
         Arena::kAlignment;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Plan& plan, const BackendConfig& config, int index, const CudaOptions& options)
      : index_(index),
        options_(options),
        model_(ResidentModel::load(plan, config, options.multiprocessors, stream_.get())),
        slots_(model_.scratch(), config.slots, stream_.get()),
        staging_(batch_bytes(config, model_.scratch()), stream_.get()),
        steps_{Step(config.max_rows), Step(config.max_rows)} {
    expired() = 0;
    const Scratch& scratch = model_.scratch();
    sample_ = {
        .biases = scratch.biases,
        .uses = scratch.uses,
        .masks = scratch.masks,
        .slot_tokens = scratch.slot_tokens,
        .scratch = scratch.draws,
        .spin_limit = {static_cast<uint64_t>(options.spin_seconds * SpinLimit::kCyclesPerSecond),
                       &expired()},
        .vocab_size = plan.dimensions.vocab_size,
        .pitch = scratch.vocab_pitch,
        .most_ctas = prepare_sampler() * options.multiprocessors,
    };
    for_each_plan(plan, [&](const Plan& each) {
      runners_.emplace_back(each, model_.scratches[runners_.size()],
                            SharedState{options_, stream_.get(), slots_, sample_, model_.exchange});
    });
  }

  ~CudaBackend() override {
    closing_scope_.emplace(index_);
    cudaStreamSynchronize(stream_.get());
  }

  int grow(int pages) override {
    const DeviceScope scope(index_);
    return model_.grow(pages, slots_.count());
  }

  void open(int slot, const SamplerSettings& settings, std::span<const TokenBias> biases,
            std::span<const int32_t> prompt, std::span<const int32_t> generated) override {
    const DeviceScope scope(index_);
    slots_.open(slot, settings, biases, prompt, generated);
    runners_.front().open(slot);
  }

  void mask(int slot, std::span<const uint32_t> allowed,
            std::span<const TokenBias> /*biases*/) override {
    const DeviceScope scope(index_);
    slots_.mask(slot, allowed);
  }

  void submit(const Batch& batch) override {
    const DeviceScope scope(index_);
    Step& step = steps_[submitted_ % steps_.size()];
    step.result_count = batch.outputs.size();
    Arena& staging = staging_.next();
    for (const Segment& segment : batch.segments) {
      slots_.update_pages(segment, staging);
      slots_.update_draft(segment, staging);
    }
    runners_.front().run(batch, misses_for(batch), staging, step.first_result());
    sample_.results = step.first_result();
    launch_keep_hits(sample_, slots_.drafts_of(batch, staging), misses_of(submitted_),
                     stream_.get());
    check(cudaEventRecord(step.done.get(), stream_.get()), "submitting a step");
    ++submitted_;
  }

  void run_drafter(int plan, const Batch& batch) override {
    const DeviceScope scope(index_);
    Arena& staging = staging_.next();
    for (const Segment& segment : batch.segments) slots_.update_pages(segment, staging);
    runners_[1 + plan].run(batch, misses_for(batch), staging,
                           static_cast<RowResult*>(draft_results_.get()));
  }

  std::span<const RowResult> collect() override {
    const DeviceScope scope(index_);
    const Step& step = steps_[collected_++ % steps_.size()];
    check(cudaEventSynchronize(step.done.get()), "running a step");
    if (expired() != 0) {
      fail<DeviceError>("a GPU kernel gave up after about ", options_.spin_seconds,
                        " s. Load the model again. Under a debugger or a sanitizer, raise "
                        "WARPFUSE_SPIN_SECONDS");
    }
    return {step.first_result(), step.result_count};
  }

 private:
  std::span<int32_t> misses_of(size_t step) const {
    const size_t slots = slots_.count();
    return {model_.scratch().misses + step % kMaxStepsInFlight * slots, slots};
  }

  const int32_t* misses_for(const Batch& batch) const {
    const int steps_back = batch.rollback.steps_back;
    return steps_back > 0 ? misses_of(submitted_ - steps_back).data() : nullptr;
  }

  int& expired() const { return *static_cast<int*>(expired_.get()); }

  std::optional<DeviceScope> closing_scope_;  // first, so that it outlasts the other members
  int index_;
  CudaOptions options_;
  Stream stream_ = make_stream();
  ResidentModel model_;
  Slots slots_;
  Staging staging_;
  std::array<Step, kMaxStepsInFlight> steps_;
  PinnedMemory draft_results_ = allocate_pinned(kDecodeRows * sizeof(RowResult));  // never read
  PinnedMemory expired_ = allocate_pinned(sizeof(int));
  SampleArguments sample_{};
  std::deque<PlanRunner> runners_;  // by plan
  size_t submitted_ = 0;
  size_t collected_ = 0;
};

}  // namespace

std::unique_ptr<Backend> load_backend(const Plan& plan, const BackendConfig& config, int index,
                                      const CudaOptions& options) {
  return std::make_unique<CudaBackend>(plan, config, index, options);
}

}  // namespace warpfuse::cuda
