#include "cpu/plan_runner.h"

#include <algorithm>
#include <stdexcept>

#include "core/error.h"

namespace warpfuse::cpu {

PassScratch::PassScratch(const Plan& plan, int max_rows, int vocab_size, Arena& arena)
    : rows(arena.allocate<Row>(max_rows), max_rows),
      activations(plan, max_rows, std::min(max_rows, kMaxHeadRows), arena),
      first_rows(arena.allocate<int>(max_rows)),
      wanted_rows(arena.allocate<int>(max_rows)) {
  if (const Sample* sample = plan.sample(); sample != nullptr && !sample->logit_of.empty()) {
    mapped_logits = allocate_rows(arena, kMaxHeadRows, vocab_size);
  }
}

PlanRunner::PlanRunner(const Plan& plan, const ResidentPlan& resident, const PassScratch& scratch,
                       const SharedState& shared)
    : plan_(resident),
      scratch_(scratch),
      shared_(shared),
      executor_(resident, shared.pages, scratch.activations, shared.kernels, shared.pool),
      drop_rows_from_(plan.drop_rows_from()),
      head_(plan.head_stage()),
      kept_values_(plan.dataflow().live_before(drop_rows_from_)),
      imported_(plan.imported),
      exported_(plan.exported),
      exports_every_row_(!plan.drafter.empty()),
      sample_(plan.sample() != nullptr ? std::optional(*plan.sample()) : std::nullopt) {}

void PlanRunner::run(const Batch& batch, RowResult* results) {
  const std::span<Row> rows = flatten(batch.segments);
  const std::span<const int> wanted = wanted_rows(batch);
  const auto layers = std::span<const ResidentStage>(plan_.stages).first(head_);
  if (imported_) import_rows(batch.segments, *imported_);
  executor_.run(layers.first(drop_rows_from_), rows, batch.segments);
  if (exported_ && exports_every_row_) export_rows(batch.segments, *exported_);
  executor_.keep_rows(rows, wanted, kept_values_);
  executor_.run(layers.subspan(drop_rows_from_), rows.first(wanted.size()));

  const auto& head = std::get<PackedLinear>(plan_.stages[head_]);
  const auto outputs = static_cast<int>(batch.outputs.size());
  for (int first = 0; first < outputs; first += kMaxHeadRows) {
    const int count = std::min(kMaxHeadRows, outputs - first);
    const Rows logits = executor_.run_head(head, {first, first + count});
    answer({batch.segments, batch.outputs.subspan(first, count)}, logits, results + first);
  }
  if (exported_ && !exports_every_row_) export_outputs(batch, *exported_);
}

std::span<Row> PlanRunner::flatten(std::span<const Segment> segments) {
  int count = 0;
  for (int index = 0; const Segment& segment : segments) {
    if (count + segment.tokens.size() > scratch_.rows.size()) {
      fail<std::logic_error>("a batch has more than the ", scratch_.rows.size(),
                             " rows reserved at load");
    }
    scratch_.first_rows[index++] = count;
    const int end = segment.position + static_cast<int>(segment.tokens.size());
    for (int position = segment.position; const int32_t token : segment.tokens) {
      scratch_.rows[count++] = {token < 0 ? shared_.sampler.token(segment.slot, token) : token,
                                position++, segment.tables.data(), segment.kind, end};
    }
  }
  return scratch_.rows.first(count);
}

std::span<const int> PlanRunner::wanted_rows(const Batch& batch) {
  int* end = scratch_.wanted_rows;
  for (const Output& output : batch.outputs) {
    *end++ = scratch_.first_rows[output.segment] + output.row;
  }
  return {scratch_.wanted_rows, end};
}

void PlanRunner::import_rows(std::span<const Segment> segments, ValueId id) {
  for (int index = 0; const Segment& segment : segments) {
    std::copy_n(shared_.exchange[segment.exchange_row], segment.tokens.size() * value(id).stride,
                value(id)[scratch_.first_rows[index++]]);
  }
}

void PlanRunner::export_rows(std::span<const Segment> segments, ValueId id) {
  for (int index = 0; const Segment& segment : segments) {
    std::copy_n(value(id)[scratch_.first_rows[index++]], segment.tokens.size() * value(id).stride,
                shared_.exchange[segment.exchange_row]);
  }
}

void PlanRunner::export_outputs(const Batch& batch, ValueId id) {
  for (int index = 0; const Output& output : batch.outputs) {
    std::copy_n(value(id)[index++], value(id).stride,
                shared_.exchange[batch.segments[output.segment].exchange_row + output.row]);
  }
}

// As the Sample gives them to the sampler.
const float* PlanRunner::model_logits(float* logits, int row) {
  const auto& head = std::get<PackedLinear>(plan_.stages[head_]);
  const Sample& sample = sample_.value();
  if (sample.cap > 0) shared_.kernels.cap_row(sample.cap, logits, head.matrix.rows);
  if (sample.logit_of.empty()) return logits;
  std::ranges::transform(sample.logit_of, scratch_.mapped_logits[row],
                         [&](int32_t index) { return index < 0 ? kAbsentLogit : logits[index]; });
  return scratch_.mapped_logits[row];
}

// Runs any Sample, for a batch with at most kMaxHeadRows outputs.
void PlanRunner::answer(const Batch& batch, Rows logits, RowResult* results) {
  if (!sample_) return;
  const int count = static_cast<int>(batch.outputs.size());
  Sampler& sampler = shared_.sampler;
  const int lanes = std::min(count, sampler.lanes());
  shared_.pool.parallel_for(lanes, [&](int lane) {
    for (int index = lane; index < count; index += lanes) {
      const Output& output = batch.outputs[index];
      const Segment& segment = batch.segments[output.segment];
      const float* row = model_logits(logits[index], index);
      if (output.logits != nullptr) std::copy_n(row, sampler.vocab_size(), output.logits);
      results[index] = output.target >= 0
                           ? sampler.score(row, segment.slot, output.target)
                           : sampler.draw(row, segment.slot, DrawRole::of(segment, output), lane);
    }
  });
  for (int index = 0; index < count; ++index) {
    const Output& output = batch.outputs[index];
    const Segment& segment = batch.segments[output.segment];
    if (output.target >= 0) continue;
    sampler.keep(segment.slot, DrawRole::of(segment, output).token, results[index].token);
  }
}

}  // namespace warpfuse::cpu
