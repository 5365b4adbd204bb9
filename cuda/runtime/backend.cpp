#include "cuda/runtime/backend.h"

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>

#include "cuda/common/trace.h"
#include "cuda/decode/decode.h"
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

  Step(const BackendConfig& config, int pages_per_slot) {
    const auto place = [&](Arena arena) {
      const size_t entries = static_cast<size_t>(config.slots) * pages_per_slot;
      lists = RowLists::place(config, arena);
      results = arena.allocate<RowResult>(config.max_rows);
      page_tables = {arena.allocate<int32_t>(entries), entries};
      return arena.used();
    };
    const size_t bytes = place({});
    memory = allocate_pinned(bytes);
    place({memory.get(), bytes});
  }
};

// Row `offset` of a segment whose rows from `first_offset` on are in one pass.
Row make_row(const Segment& segment, int offset, int first_offset, int residual) {
  const int position = segment.position + offset;
  return {
      .token = segment.tokens[offset],
      .position = position,
      .slot = segment.slot,
      .page = segment.pages[position / kPageTokens],
      .first_fresh = segment.position + first_offset,
      .residual = residual,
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
        model_(ResidentModel::load(plan, config, options.multiprocessors, stream_.get())),
        slots_(model_.scratch, config.slots, stream_.get()),
        steps_{Step(config, space().pages_per_slot), Step(config, space().pages_per_slot)},
        prefill_(
            model_.scratch.prefill_context(config.dtype, options.multiprocessors, stream_.get())) {
    prepare_prefill(prefill_, prefill_ops());
    if (model_.scratch.quantized_rows.codes != nullptr && !prefill_.sm90) {
      fail<std::logic_error>("only the sm_90 kernels take a plan with quantised prompt rows");
    }
    if (config.dtype != DType::kF32) {
      decode_kernel_.emplace(DecodeConfig{
          .dtype = config.dtype,

          .ops = ops(),
          .ctas = options.multiprocessors,
          .shared_bytes = options.shared_bytes,
      });
    }
    expired() = 0;
    const SpinLimit limit{static_cast<uint64_t>(options.spin_seconds * 1e9), &expired()};
    const Scratch& scratch = model_.scratch;
    decode_ = {.mailboxes = scratch.mailboxes,
               .arrivals = scratch.arrivals,
               .spin_limit = limit,
               .space = space()};
    sample_ = {
        .logits = scratch.logits(),
        .biases = scratch.biases,
        .uses = scratch.uses,
        .masks = scratch.masks,
        .sampled_tokens = space().sampled_tokens,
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

  void open(int slot, const SamplerSettings& settings, std::span<const TokenBias> biases,
            std::span<const int32_t> prompt) override {
    const DeviceScope scope(index_);
    slots_.open(slot, settings, biases, prompt);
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
    decode_.row_count = sample_.draw_count = 0;

    Arena staging(step.page_tables.data(), step.page_tables.size_bytes());
    for (const Segment& segment : batch.segments) slots_.update_pages(segment, staging);
    submit_decode(batch);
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
  const Workspace& space() const { return model_.scratch.space; }
  int& expired() const { return *static_cast<int*>(expired_.get()); }
  int head_index() const { return static_cast<int>(ops().size()) - 1; }
  std::span<const Op> ops() const { return model_.scratch.program.ops; }
  std::span<const PrefillOp> prefill_ops() const { return model_.scratch.prefill_ops; }

  bool decodes(const Segment& segment) const {
    return decode_kernel_ && segment.kind == RowKind::kGenerated;
  }

  void submit_decode(const Batch& batch) {
    const auto flush = [&] {
      if (decode_.row_count == 0) return;
      const TraceRange range("decode");
      launch_decode(0, sample_.draw_count > 0 ? head_index() + 1 : head_index());
      sample(batch);
    };
    for_each_row(
        batch, [&](const Segment& segment) { return decodes(segment); },
        [&](const Segment& segment, int offset, std::optional<int> output) {
          const int index = decode_.row_count++;
          decode_.rows[index] = make_row(segment, offset, std::max(offset - index, 0), index);
          if (output) add_draw(batch, *output, decode_.rows[index], index);
          if (decode_.row_count == kDecodeRows) flush();
        });
    flush();
  }

  void submit_prefill(const Batch& batch, const RowLists& staged) {
    const auto prefills = [&](const Segment& segment) { return !decodes(segment); };
    const RowLists& lists = model_.scratch.lists;
    Pass pass{.rows = lists.rows, .tiles = lists.tiles};
    int head_rows = 0;
    for_each_row(batch, prefills,
                 [&](const Segment& segment, int offset, std::optional<int> output) {
                   if (offset % prefill_.query_tile_rows() == 0)
                     staged.tiles[pass.tile_count++] = {pass.row_count, 0};
                   ++staged.tiles[pass.tile_count - 1].rows;
                   staged.rows[pass.row_count] = make_row(segment, offset, 0, pass.row_count);
                   if (output) staged.head_rows[head_rows++] = staged.rows[pass.row_count];
                   ++pass.row_count;
                 });
    if (pass.row_count == 0) return;
    const TraceRange range("prefill");
    send(lists.rows, staged.rows, pass.row_count);
    send(lists.tiles, staged.tiles, pass.tile_count);
    run_layers(prefill_, prefill_ops().first(head_index()), model_.scratch.row_drop, pass,
               std::span(staged.head_rows, head_rows));
    if (!decode_kernel_) send(lists.head_rows, staged.head_rows, head_rows);

    int done = 0;
    for (int output = 0; output < std::ssize(batch.outputs); ++output) {
      if (!prefills(batch.segments[batch.outputs[output].segment])) continue;
      add_draw(batch, output, staged.head_rows[done++], sample_.draw_count);
      if (const int count = sample_.draw_count; count == kDecodeRows || done == head_rows) {
        launch_head(staged, done - count, count);
        sample(batch);
      }
    }
  }

  // So few rows need logits that the head is bound by memory, like decode, whose kernel it uses.
  void launch_head(const RowLists& staged, int first, int count) {
    if (!decode_kernel_) {
      const Pass pass{.rows = model_.scratch.lists.head_rows + first, .row_count = count};
      return run_prefill(prefill_, prefill_ops().last(1), pass);
    }
    std::copy_n(staged.head_rows + first, count, decode_.rows);
    decode_.row_count = count;
    launch_decode(head_index(), head_index() + 1);
  }

  void launch_decode(int first_op, int end_op) {
    decode_.op_count = options_.launch_per_stage ? 1 : end_op - first_op;
    for (int op = first_op; op < end_op; op += decode_.op_count) {
      const TraceRange range(decode_.op_count == 1 ? prefill_ops()[op].name : "model");
      decode_.ops = model_.scratch.program.on_device + op;
      decode_kernel_->launch(decode_, op == 0 && decode_.op_count >= head_index(), stream_.get());
    }
    decode_.row_count = 0;
  }

  void add_draw(const Batch& batch, int output, const Row& row, int logits_row) {
    sample_.draws[sample_.draw_count++] =
        slots_.draw_for(batch.outputs[output], row, logits_row, output);
  }

  void sample(const Batch& batch) {
    if (sample_.draw_count == 0) return;
    const TraceRange range("sample");
    launch_sampler(sample_, options_.multiprocessors, stream_.get());
    for (const Draw& draw : std::span(sample_.draws, sample_.draw_count)) {
      float* logits = batch.outputs[draw.result].logits;
      if (logits == nullptr) continue;
      const size_t start = static_cast<size_t>(draw.logits_row) * sample_.pitch;
      check(cudaMemcpyAsync(logits, sample_.logits + start, sample_.vocab_size * sizeof(float),
                            cudaMemcpyDeviceToHost, stream_.get()),
            "fetching logits");
    }
    sample_.draw_count = 0;
  }

  template <class T>
  void send(T* to, const T* from, int count) const {
    check(cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyHostToDevice, stream_.get()),
          "sending a batch");
  }

  std::optional<DeviceScope> closing_scope_;  // first, so that it outlasts the other members
  int index_;
  CudaOptions options_;
  Stream stream_ = make_stream();
  ResidentModel model_;
  Slots slots_;
  std::array<Step, kMaxStepsInFlight> steps_;
  PinnedMemory expired_ = allocate_pinned(sizeof(int));
  PrefillContext prefill_;
  std::optional<DecodeKernel> decode_kernel_;  // none in FP32, where every row takes prefill
  DecodeArguments decode_{};                   // collects the rows of the next launch
  SampleArguments sample_{};                   // and their draws
  size_t submitted_ = 0;
  size_t collected_ = 0;
};

}  // namespace

std::unique_ptr<Backend> load_backend(const Plan& plan, const BackendConfig& config, int index,
                                      const CudaOptions& options) {
  return std::make_unique<CudaBackend>(plan, config, index, options);
}

}  // namespace warpfuse::cuda
