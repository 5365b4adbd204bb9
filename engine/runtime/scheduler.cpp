#include "runtime/scheduler.h"

#include <algorithm>
#include <utility>

namespace warpfuse {

Scheduler::Scheduler(const BackendConfig& config)
    : max_rows_(config.max_rows), pool_(config.pages), slots_(config.slots) {
  for (Sequence& sequence : slots_) sequence.pages.reserve(pages_for(config.max_context));
  running_.reserve(config.slots);
  admissions_.reserve(config.slots);
  segments_.reserve(config.slots);
  outputs_.reserve(config.max_rows);
  for (auto& recipients : recipients_) recipients.reserve(config.max_rows);
}

void Scheduler::enqueue(RequestQueue& arrivals) { waiting_.splice(waiting_.end(), arrivals); }

std::span<const Scheduler::Admission> Scheduler::admit() {
  retire();
  admissions_.clear();
  for (; !waiting_.empty(); waiting_.pop_front()) {
    if (waiting_.front()->ended()) continue;
    const Task& task = waiting_.front()->task();
    const auto free = std::ranges::find_if(slots_, [](auto& slot) { return !slot.request; });
    if (free == slots_.end() || !pool_.take(pages_for(task.rows()), free->pages)) break;
    free->request = std::move(waiting_.front());
    free->position = 0;
    running_.push_back(static_cast<int>(free - slots_.begin()));
    admissions_.push_back({running_.back(), &task});
  }
  return admissions_;
}

// A step that ran ahead of a stop or a cancel still writes to the sequence's slot and pages.
void Scheduler::retire() {
  std::erase_if(running_, [&](int slot) {
    Sequence& sequence = slots_[slot];
    if (!sequence.request->ended() || sequence.last_step > finished_) return false;
    pool_.give_back(sequence.pages);
    sequence.request.reset();
    return true;
  });
}

// Prompts finish in order of admission, so this order serves every decoding row before any prompt.
Batch Scheduler::start_step() {
  segments_.clear();
  outputs_.clear();
  recipients_[started_ % kMaxStepsInFlight].clear();
  int row_budget = max_rows_;
  for (const int slot : running_) row_budget -= add_segment(slot, row_budget);
  if (!segments_.empty()) ++started_;
  return {segments_, outputs_};
}

// Returns the number of rows added.
int Scheduler::add_segment(int slot, int row_budget) {
  Sequence& sequence = slots_[slot];
  const Task& task = sequence.request->task();
  const int most_rows = std::min(row_budget, task.rows() - sequence.position);
  if (most_rows == 0 || sequence.request->ended()) return 0;

  Segment segment{
      slot, RowKind::kGenerated, sequence.position, {&kSampledToken, 1}, sequence.pages};
  if (const int prompt_left = task.prompt_size() - sequence.position; prompt_left > 0) {
    segment.kind = task.prompt_kind;
    segment.tokens =
        std::span(task.prompt).subspan(sequence.position, std::min(most_rows, prompt_left));
  }
  add_outputs(*sequence.request, segment);
  segments_.push_back(segment);

  const auto rows = static_cast<int>(segment.tokens.size());
  sequence.position += rows;
  sequence.last_step = started_ + 1;
  return rows;
}

void Scheduler::add_outputs(Request& request, const Segment& segment) {
  const auto add = [&](int row, int32_t target, float* logits) {
    outputs_.push_back({static_cast<int>(segments_.size()), row, target, logits});
    recipients_[started_ % kMaxStepsInFlight].push_back(&request);
  };
  const Task& task = request.task();
  const auto rows = static_cast<int>(segment.tokens.size());
  if (task.goal == Goal::kGenerate) {
    if (segment.position + rows >= task.prompt_size()) add(rows - 1, -1, nullptr);
    return;
  }
  for (int row = 0; row < rows; ++row) {
    const int position = segment.position + row;
    // A row that only wants logits still needs some target, or it would sample.
    const int32_t target = task.goal == Goal::kScore ? task.prompt[position + 1] : 0;
    add(row, target, request.logits_row(position));
  }
}

void Scheduler::finish_step(std::span<const RowResult> results) {
  const auto& recipients = recipients_[finished_++ % kMaxStepsInFlight];
  for (size_t index = 0; index < recipients.size(); ++index) {
    recipients[index]->accept(results[index]);
  }
}

void Scheduler::end_all(const std::exception_ptr& error) {
  for (const int slot : running_) slots_[slot].request->fail_with(error);
  for (const auto& request : waiting_) request->fail_with(error);
}

}  // namespace warpfuse
