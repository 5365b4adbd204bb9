#include "cuda/runtime/plan_runner.h"

#include <algorithm>
#include <stdexcept>

#include "cuda/common/trace.h"
#include "cuda/runtime/prefill.h"

namespace warpfuse::cuda {
namespace {

Row make_row(const Segment& segment, int offset, int residual = 0) {
  const int32_t token = segment.tokens[offset];
  const int position = segment.position + offset;
  const int first_guess =
      segment.position + static_cast<int>(segment.tokens.size()) - segment.guesses;
  return {
      .token = token < 0 ? ~token_place(segment.slot, token) : token,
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

// `list` has room to grow.
void append(std::span<RowCopy>& list, RowCopy copy) {
  list = {list.data(), list.size() + 1};
  list.back() = copy;
}

}  // namespace

PlanRunner::PlanRunner(const Plan& plan, const Scratch& scratch, const SharedState& shared)
    : scratch_(scratch),
      shared_(shared),
      context_(scratch.pass_context(shared.options.multiprocessors, shared.stream)),
      logit_cap_(plan.sample() != nullptr ? std::optional(plan.sample()->cap) : std::nullopt),
      exports_every_row_(!plan.drafter.empty()),
      state_writes_(shared.slots.count()) {
  context_.shared_bytes = shared.options.shared_bytes;
  prepare_prefill(context_, ops());
  if (context_.quantized_rows.codes != nullptr && !context_.sm90) {
    fail<std::logic_error>("only the sm_90 kernels take a plan with quantised prompt rows");
  }
  if (context_.dtype != DType::kF32) {
    decoder_.emplace(scratch, context_, shared.options, shared.sample.spin_limit);
  }
  draws_.reserve(scratch.logit_rows);
  shared_.sample.logits = scratch.logit_of != nullptr ? scratch.mapped_logits : scratch.logits();
}

size_t PlanRunner::staging_bytes(const BackendConfig& config) {
  Arena counter;
  RowLists::place(config.max_rows, counter);
  counter.allocate<RowCopy>(config.max_rows);
  counter.allocate<RowCopy>(config.max_rows);
  return counter.used() + Arena::kAlignment;
}

void PlanRunner::run(const Batch& batch, const int32_t* misses, Arena& staging,
                     RowResult* results) {
  int rows = 0;
  for (const Segment& segment : batch.segments) rows += static_cast<int>(segment.tokens.size());
  const RowLists staged = RowLists::place(rows, staging);
  imports_ = {staging.allocate<RowCopy>(rows), 0};
  exports_ = {staging.allocate<RowCopy>(rows), 0};
  shared_.sample.results = results;
  shared_.sample.misses = misses;
  exchange_misses_ = batch.rollback.of_exchange_rows ? misses : nullptr;
  if (decoder_) decoder_->roll_back_by(misses);
  draws_.clear();
  run_decode(batch, staged);
  run_prefill(batch, staged);
}

void PlanRunner::run_decode(const Batch& batch, const RowLists& staged) {
  std::span<Row> rows(staged.decode_rows, 0);
  const auto flush = [&] {
    const TraceRange range("decode");
    import_rows();
    decoder_->run_model(rows, staged.block_rows + (rows.data() - staged.decode_rows),
                        /*with_head=*/!draws_.empty());
    export_rows();
    sample(batch);
    rows = rows.last(0);
  };
  for_each_row(
      batch, [&](const Segment& segment) { return decodes(segment); },
      [&](const Segment& segment, int offset, std::optional<int> output) {
        Row row = make_row(segment, offset);
        if (offset == 0 && !segment.state.pages.empty()) state_writes_.adjust(row, segment, batch);
        while (!decoder_->add(rows, row)) flush();
        add_row(rows.back().residual, segment, offset);
        if (output) add_draw(batch, *output, rows.back().residual);
      });
  if (!rows.empty()) flush();
}

void PlanRunner::run_prefill(const Batch& batch, const RowLists& staged) {
  const auto prefills = [&](const Segment& segment) { return !decodes(segment); };
  const RowLists& lists = scratch_.lists;
  // The rows of a block all claim one position, so they cannot share a tile
  const int tile_rows = scratch_.block_size > 0 ? 1 : context_.query_tile_rows();
  Pass pass{.rows = lists.rows, .tiles = lists.tiles, .block_rows = lists.block_rows};
  int head_rows = 0;
  for_each_row(batch, prefills, [&](const Segment& segment, int offset, std::optional<int> output) {
    const int index = pass.row_count++;
    if (offset % tile_rows == 0) staged.tiles[pass.tile_count++] = {index, 0};
    ++staged.tiles[pass.tile_count - 1].rows;
    staged.rows[index] = make_row(segment, offset, index);
    add_row(index, segment, offset);
    if (output) staged.head_rows[head_rows++] = staged.rows[index];
  });
  if (pass.row_count == 0) return;
  const TraceRange range("prefill");
  const auto row_count = static_cast<size_t>(pass.row_count);
  send_rows(context_, lists.rows, {staged.rows, row_count}, misses());
  send(lists.tiles, staged.tiles, pass.tile_count, context_.stream);
  if (scratch_.block_size > 0) {
    std::transform(staged.rows, staged.rows + pass.row_count, staged.block_rows, as_last_of_block);
    send_rows(context_, lists.block_rows, {staged.block_rows, row_count}, misses());
  }
  const std::span<Row> wanted(staged.head_rows, head_rows);
  import_rows();
  run_layers(context_, ops().first(ops().size() - 1), scratch_.row_drop, pass, wanted);

  const size_t most = decoder_ ? decoder_->most_rows() : scratch_.logit_rows;
  size_t done = 0;
  for (int output = 0; output < std::ssize(batch.outputs); ++output) {
    if (!prefills(batch.segments[batch.outputs[output].segment])) continue;
    add_draw(batch, output, static_cast<int>(draws_.size()));
    if (++done < wanted.size() && draws_.size() < most) continue;
    run_head(wanted.first(done).last(draws_.size()));
    sample(batch);
  }
  export_rows();
}

// So few rows need logits that the head is bound by memory, like decode, whose kernels it uses.
void PlanRunner::run_head(std::span<const Row> rows) {
  if (decoder_) return decoder_->run_head(rows);
  Row* const listed = scratch_.lists.head_rows;
  send_rows(context_, listed, rows, misses());
  cuda::run_prefill(context_, ops().last(1), {listed, static_cast<int>(rows.size())});
}

void PlanRunner::add_row(int index, const Segment& segment, int offset) {
  const RowCopy copy{index, segment.exchange_row + offset, segment.slot};
  if (scratch_.imported.data != nullptr) append(imports_, copy);
  if (scratch_.exported.data != nullptr && exports_every_row_) append(exports_, copy);
}

void PlanRunner::add_draw(const Batch& batch, int index, int logits_row) {
  const Output& output = batch.outputs[index];
  const Segment& segment = batch.segments[output.segment];
  draws_.push_back(shared_.slots.draw_for(segment, output, logits_row, index));
  if (scratch_.exported.data != nullptr && !exports_every_row_)
    append(exports_, {logits_row, segment.exchange_row + output.row, segment.slot});
}

void PlanRunner::import_rows() {
  launch_copy_rows(context_,
                   {scratch_.imported, shared_.exchange, exchange_misses_, /*imports=*/true},
                   imports_);
  imports_ = imports_.last(0);
}

void PlanRunner::export_rows() {
  launch_copy_rows(context_,
                   {scratch_.exported, shared_.exchange, exchange_misses_, /*imports=*/false},
                   exports_);
  exports_ = exports_.last(0);
}

void PlanRunner::sample(const Batch& batch) {
  if (!logit_cap_ || draws_.empty()) return draws_.clear();
  const TraceRange range("sample");
  SampleArguments& arguments = shared_.sample;
  const int rows = draws_.back().logits_row + 1;
  if (*logit_cap_ > 0) {
    launch_cap_logits(context_, scratch_.logits(), size_t{1} * rows * scratch_.vocab_pitch,
                      *logit_cap_);
  }
  if (scratch_.logit_of != nullptr) {
    launch_map_logits(context_,
                      {scratch_.logits(), scratch_.vocab_pitch, scratch_.logit_of,
                       scratch_.mapped_logits, arguments.pitch, arguments.vocab_size},
                      rows);
  }
  launch_sampler(arguments, draws_, context_.stream);
  for (const Draw& draw : draws_) {
    float* logits = batch.outputs[draw.result].logits;
    if (logits == nullptr) continue;
    const size_t start = static_cast<size_t>(draw.logits_row) * arguments.pitch;
    check(cudaMemcpyAsync(logits, arguments.logits + start, arguments.vocab_size * sizeof(float),
                          cudaMemcpyDeviceToHost, context_.stream),
          "fetching logits");
  }
  draws_.clear();
}

}  // namespace warpfuse::cuda
