#include "cuda/runtime/backend.h"

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>
#include <vector>

#include "cuda/common/trace.h"
#include "cuda/runtime/decoder.h"
#include "cuda/runtime/prefill.h"
#include "cuda/runtime/resident_model.h"
#include "cuda/runtime/slots.h"

namespace warpfuse::cuda {
namespace {

// The pinned memory of one step in flight.
struct Step {
  PinnedMemory memory;
  Event done = make_event();
  RowLists lists{};
  RowResult* results = nullptr;
  std::span<int32_t> page_tables;
  size_t result_count = 0;

  Step(const BackendConfig& config, size_t table_entries) {
    const auto place = [&](Arena arena) {
      lists = RowLists::place(config, arena);
      results = arena.allocate<RowResult>(config.max_rows);
      page_tables = {arena.allocate<int32_t>(table_entries), table_entries};
      return arena.used();
    };
    const size_t bytes = place({});
    memory = allocate_pinned(bytes);
    place({memory.get(), bytes});
  }
};

Row make_row(const Segment& segment, int offset, int residual = 0) {
  const int position = segment.position + offset;
  const int first_guess =
      segment.position + static_cast<int>(segment.tokens.size()) - segment.guesses;
  return {
      .token = segment.tokens[offset],
      .position = position,
      .slot = segment.slot,
      .first_fresh = segment.position,
      .residual = residual,
      // A later row may start a pass of its own
      .absorbed = offset == 0 ? segment.state.position : std::min(position, first_guess),
      .first_guess = first_guess,
  };
}

// Calls `visit(segment, offset, output)` for the rows of the segments that `chosen` accepts.
// `output` indexes the batch's outputs.
template <class Chosen, class Visitor>
void for_each_row(const Batch& batch, Chosen chosen, Visitor visit) {
  int output = 0;
  for (int index = 0; index < std::ssize(batch.segments); ++index) {
    const Segment& segment = batch.segments[index];
    for (int offset = 0; offset < std::ssize(segment.tokens); ++offset) {
      const bool wanted = output < std::ssize(batch.outputs) &&
                          batch.outputs[output].segment == index &&
                          batch.outputs[output].row == offset;
      if (chosen(segment)) visit(segment, offset, wanted ? std::optional(output) : std::nullopt);
      if (wanted) ++output;
    }
  }
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Plan& plan, const BackendConfig& config, int index, const CudaOptions& options)
      : index_(index),
        options_(options),
        logit_cap_(std::get<Sample>(plan.stages.back()).cap),
        model_(ResidentModel::load(plan, config, options.multiprocessors, stream_.get())),
        slots_(model_.scratch, config.slots, stream_.get()),
        steps_{Step(config, model_.scratch.table_entries),
               Step(config, model_.scratch.table_entries)},
        context_(model_.scratch.pass_context(options.multiprocessors, stream_.get())) {
    context_.shared_bytes = options.shared_bytes;
    prepare_prefill(context_, prefill_ops());
    prepare_sampler();
    if (context_.quantized_rows.codes != nullptr && !context_.sm90) {
      fail<std::logic_error>("only the sm_90 kernels take a plan with quantised prompt rows");
    }
    expired() = 0;
    const SpinLimit limit{static_cast<uint64_t>(options.spin_seconds * 1e9), &expired()};
    const Scratch& scratch = model_.scratch;
    if (config.dtype != DType::kF32) decoder_.emplace(scratch, context_, options, limit);
    draws_.reserve(scratch.logit_rows);
    sample_ = {
        .logits = scratch.logits(),
        .biases = scratch.biases,
        .uses = scratch.uses,
        .masks = scratch.masks,
        .sampled_tokens = scratch.sampled_tokens,
        .scratch = scratch.draws,
        .spin_limit = limit,
        .vocab_size = plan.dimensions.vocab_size,
        .pitch = scratch.vocab_pitch,
    };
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
    sample_.results = step.results;
    draws_.clear();

    Arena staging(step.page_tables.data(), step.page_tables.size_bytes());
    for (const Segment& segment : batch.segments) slots_.update_pages(segment, staging);
    submit_decode(batch, step.lists);
    submit_prefill(batch, step.lists);
    check(cudaEventRecord(step.done.get(), stream_.get()), "submitting a step");
    ++submitted_;
  }

  std::span<const RowResult> collect() override {
    const DeviceScope scope(index_);
    const Step& step = steps_[collected_++ % steps_.size()];
    check(cudaEventSynchronize(step.done.get()), "running a step");
    if (expired() != 0) {
      fail<DeviceError>("a GPU kernel gave up after ", options_.spin_seconds,
                        " s. Load the model again. Under a debugger or a sanitizer, raise "
                        "WARPFUSE_SPIN_SECONDS");
    }
    return {step.results, step.result_count};
  }

 private:
  int& expired() const { return *static_cast<int*>(expired_.get()); }

  std::span<const PrefillOp> prefill_ops() const { return model_.scratch.prefill_ops; }

  bool decodes(const Segment& segment) const {
    return decoder_ && segment.kind == RowKind::kGenerated;
  }

  void submit_decode(const Batch& batch, const RowLists& staged) {
    std::span<Row> rows(staged.decode_rows, 0);
    const auto flush = [&] {
      const TraceRange range("decode");
      decoder_->run_model(rows, /*with_head=*/!draws_.empty());
      sample(batch);
      rows = rows.last(0);
    };
    for_each_row(
        batch, [&](const Segment& segment) { return decodes(segment); },
        [&](const Segment& segment, int offset, std::optional<int> output) {
          while (!decoder_->add(rows, make_row(segment, offset))) flush();
          if (output) add_draw(batch, *output, rows.back(), rows.back().residual);
        });
    if (!rows.empty()) flush();
  }

  void submit_prefill(const Batch& batch, const RowLists& staged) {
    const auto prefills = [&](const Segment& segment) { return !decodes(segment); };
    const RowLists& lists = model_.scratch.lists;
    Pass pass{.rows = lists.rows, .tiles = lists.tiles};
    int head_rows = 0;
    for_each_row(batch, prefills,
                 [&](const Segment& segment, int offset, std::optional<int> output) {
                   if (offset % context_.query_tile_rows() == 0)
                     staged.tiles[pass.tile_count++] = {pass.row_count, 0};
                   ++staged.tiles[pass.tile_count - 1].rows;
                   staged.rows[pass.row_count] = make_row(segment, offset, pass.row_count);
                   if (output) staged.head_rows[head_rows++] = staged.rows[pass.row_count];
                   ++pass.row_count;
                 });
    if (pass.row_count == 0) return;
    const TraceRange range("prefill");
    send(lists.rows, staged.rows, pass.row_count, stream_.get());
    send(lists.tiles, staged.tiles, pass.tile_count, stream_.get());
    const std::span<Row> wanted(staged.head_rows, head_rows);
    run_layers(context_, prefill_ops().first(prefill_ops().size() - 1), model_.scratch.row_drop,
               pass, wanted);

    const size_t most = decoder_ ? decoder_->most_rows() : model_.scratch.logit_rows;
    size_t done = 0;
    for (int output = 0; output < std::ssize(batch.outputs); ++output) {
      if (!prefills(batch.segments[batch.outputs[output].segment])) continue;
      add_draw(batch, output, wanted[done++], static_cast<int>(draws_.size()));
      if (draws_.size() < most && done < wanted.size()) continue;
      run_head(wanted.first(done).last(draws_.size()));
      sample(batch);
    }
  }

  // So few rows need logits that the head is bound by memory, like decode, whose kernels it uses.
  void run_head(std::span<const Row> rows) {
    if (decoder_) return decoder_->run_head(rows);
    Row* const listed = model_.scratch.lists.head_rows;
    send(listed, rows.data(), rows.size(), stream_.get());
    run_prefill(context_, prefill_ops().last(1), {listed, static_cast<int>(rows.size())});
  }

  void add_draw(const Batch& batch, int output, const Row& row, int logits_row) {
    draws_.push_back(slots_.draw_for(batch.outputs[output], row, logits_row, output));
  }

  void sample(const Batch& batch) {
    const TraceRange range("sample");
    if (logit_cap_ > 0 && !draws_.empty()) {
      const size_t rows = draws_.back().logits_row + 1;
      launch_cap_logits(context_, model_.scratch.logits(), rows * sample_.pitch, logit_cap_);
    }
    launch_sampler(sample_, draws_, options_.multiprocessors, stream_.get());
    for (const Draw& draw : draws_) {
      float* logits = batch.outputs[draw.result].logits;
      if (logits == nullptr) continue;
      const size_t start = static_cast<size_t>(draw.logits_row) * sample_.pitch;
      check(cudaMemcpyAsync(logits, sample_.logits + start, sample_.vocab_size * sizeof(float),
                            cudaMemcpyDeviceToHost, stream_.get()),
            "fetching logits");
    }
    draws_.clear();
  }

  std::optional<DeviceScope> closing_scope_;  // first, so that it outlasts the other members
  int index_;
  CudaOptions options_;
  float logit_cap_;
  Stream stream_ = make_stream();
  ResidentModel model_;
  Slots slots_;
  std::array<Step, kMaxStepsInFlight> steps_;
  PinnedMemory expired_ = allocate_pinned(sizeof(int));
  PassContext context_;
  std::optional<Decoder> decoder_;  // none in FP32, where every row takes prefill
  SampleArguments sample_{};
  std::vector<Draw> draws_;  // of the pass that is being collected
  size_t submitted_ = 0;
  size_t collected_ = 0;
};

}  // namespace

std::unique_ptr<Backend> load_backend(const Plan& plan, const BackendConfig& config, int index,
                                      const CudaOptions& options) {
  return std::make_unique<CudaBackend>(plan, config, index, options);
}

}  // namespace warpfuse::cuda
