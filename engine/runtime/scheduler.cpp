#include "runtime/scheduler.h"

#include <algorithm>
#include <utility>

namespace warpfuse {

Scheduler::Scheduler(const BackendConfig& config)
    : max_rows_(config.max_rows), pages_(config.pages), pool_(config.pages), slots_(config.slots) {
  for (Sequence& sequence : slots_) sequence.table.pages.reserve(pages_for(config.max_context));
  running_.reserve(config.slots);
  admissions_.reserve(config.slots);
  segments_.reserve(config.slots);
  outputs_.reserve(config.max_rows);
  for (auto& recipients : recipients_) recipients.reserve(config.slots);
}

void Scheduler::enqueue(RequestQueue& arrivals) { waiting_.splice(waiting_.end(), arrivals); }

std::span<const Scheduler::Admission> Scheduler::admit() {
  retire();
  admissions_.clear();
  for (; !waiting_.empty(); waiting_.pop_front()) {
    if (waiting_.front()->ended()) continue;
    const Task& task = waiting_.front()->task();
    const auto free = std::ranges::find_if(slots_, [](auto& slot) { return !slot.request; });
    if (free == slots_.end()) break;
    if (!pool_.take(pages_for(task.rows()), task.reusable_prompt(), free->table, task.salt)) break;
    free->request = std::move(waiting_.front());
    free->started = false;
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
    pool_.give_back(sequence.table);
    sequence.request.reset();
    return true;
  });
}

// Prompts finish in order of admission, so this order serves every decoding row before any prompt.
Batch Scheduler::start_step() {
  segments_.clear();
  outputs_.clear();
  if (drafts_need_results() || masks_need_results()) return {};
  recipients_[started_ % kMaxStepsInFlight].clear();
  rows_left_ = max_rows_;
  // Drafts take only rows that cost no further reading of the weights.
  drafts_left_ = std::max(std::min(kDecodeRows, max_rows_) - static_cast<int>(running_.size()), 0);
  for (const int slot : running_) add_segment(slot);
  if (!segments_.empty()) ++started_;
  return {segments_, outputs_};
}

// Whether a step in flight draws its next token.
bool Scheduler::is_drawing(const Sequence& sequence) const {
  return sequence.last_step > finished_ &&
         sequence.position >= sequence.request->task().prompt_size();
}

bool Scheduler::masks_need_results() const {
  return std::ranges::any_of(running_, [&](int slot) {
    return slots_[slot].request->task().mask && is_drawing(slots_[slot]);
  });
}

// A draft starts from the latest token, and where the step after it starts depends on its hits.
bool Scheduler::drafts_need_results() const {
  const auto has_draft = [&](int slot) {
    const Drafter* drafter = slots_[slot].request->drafter();
    return drafter != nullptr && drafter->has_draft() && is_drawing(slots_[slot]);
  };
  return drafted_ > finished_ ||
         (std::ssize(running_) < kDecodeRows && std::ranges::any_of(running_, has_draft));
}

void Scheduler::add_segment(int slot) {
  Sequence& sequence = slots_[slot];
  const Task& task = sequence.request->task();
  if (rows_left_ == 0 || sequence.position == task.rows() || sequence.request->ended()) return;

  const bool in_prompt = sequence.position < task.prompt_size();
  const auto tokens = in_prompt ? prompt_rows(sequence) : generated_rows(sequence);
  const Segment segment{slot,
                        in_prompt ? task.prompt_kind : RowKind::kGenerated,
                        sequence.position,
                        tokens,
                        {&sequence.table.pages, 1}};
  add_outputs(sequence, segment);
  segments_.push_back(segment);

  rows_left_ -= static_cast<int>(tokens.size());
  sequence.position += static_cast<int>(tokens.size());
  sequence.last_step = started_ + 1;
}

// Steps run in their order, and every step that starts also runs. So a page is as good as written
// once its rows are in a step, and even a later prompt of that step may reuse it.
std::span<const int32_t> Scheduler::prompt_rows(Sequence& sequence) {
  const Task& task = sequence.request->task();
  if (!std::exchange(sequence.started, true)) {
    pool_.reuse(task.reusable_prompt(), sequence.table);
    sequence.position = sequence.table.shared * kPageTokens;
    sequence.request->set_cached_tokens(sequence.position);
  }
  const int end = std::min({sequence.position + rows_left_, task.prompt_size(), task.rows()});
  const auto written = std::span(task.prompt).first(end);
  if (task.shares_pages) pool_.offer(written, sequence.table);
  return written.subspan(sequence.position);
}

std::span<const int32_t> Scheduler::generated_rows(Sequence& sequence) {
  const Task& task = sequence.request->task();
  const Drafter* drafter = sequence.request->drafter();
  if (drafter == nullptr || sequence.last_step > finished_) return {&kSampledToken, 1};
  const auto tokens = drafter->next_rows(
      std::min({task.most_drafted, drafts_left_, task.rows() - sequence.position - 1}));
  drafts_left_ -= static_cast<int>(tokens.size()) - 1;
  if (tokens.size() > 1) drafted_ = started_ + 1;
  return tokens;
}

void Scheduler::add_outputs(Sequence& sequence, const Segment& segment) {
  Request& request = *sequence.request;
  const Task& task = request.task();
  const bool generates = task.goal == Goal::kGenerate;
  const size_t first_output = outputs_.size();
  const int first_position = generates ? task.prompt_size() - 1 - task.scored_rows : 0;
  for (int row = std::max(first_position - segment.position, 0); row < std::ssize(segment.tokens);
       ++row) {
    const int position = segment.position + row;
    // A row that only wants logits still needs some target, or it would sample.
    int32_t target = generates ? -1 : 0;
    if (task.goal == Goal::kScore || position < task.scored_rows)
      target = task.prompt[position + 1];
    outputs_.push_back(
        {static_cast<int>(segments_.size()), row, target, request.logits_row(position)});
  }
  const size_t results = outputs_.size() - first_output;
  const size_t guesses = segment.position >= task.prompt_size() ? results - 1 : 0;
  recipients_[started_ % kMaxStepsInFlight].push_back(
      {&sequence, results, segment.tokens.last(guesses)});
}

void Scheduler::finish_step(std::span<const RowResult> results) {
  for (const Recipient& recipient : recipients_[finished_++ % kMaxStepsInFlight]) {
    deliver(recipient, results.first(recipient.results));
    results = results.subspan(recipient.results);
  }
}

// A drafted row counts only if it was given the token that the row before it drew.
void Scheduler::deliver(const Recipient& recipient, std::span<const RowResult> results) {
  const auto& [sequence, count, draft] = recipient;
  const auto first_miss = std::ranges::mismatch(draft, results, {}, {}, &RowResult::token).in1;
  const auto hits = static_cast<int>(first_miss - draft.begin());
  const auto misses = static_cast<int>(draft.end() - first_miss);
  for (int row = 0; row < std::ssize(results) - misses; ++row) {
    sequence->request->accept(results[row], /*speculated=*/row > 0 && row <= hits);
  }
  sequence->position -= misses;
  if (!draft.empty()) sequence->request->drafter()->learn(hits, hits + misses);
}

EngineStats Scheduler::stats() const {
  return {.running = static_cast<int>(running_.size()),
          .waiting = static_cast<int>(waiting_.size()),
          .kv_cache_tokens_used = int64_t{pages_ - free_pages()} * kPageTokens};
}

void Scheduler::end_all(const std::exception_ptr& error) {
  for (const int slot : running_) slots_[slot].request->fail_with(error);
  for (const auto& request : waiting_) request->fail_with(error);
}

}  // namespace warpfuse
