#include "runtime/scheduler.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace warpfuse {
namespace {

// Admission leaves each request room for this many more tokens, so that none is preempted at once.
constexpr int kHeadroomTokens = kPageTokens / 2;

// Of the waiting requests that do not fit, the most that another may pass.
constexpr int kMostPassed = 256;

bool is_older(const std::shared_ptr<Request>& left, const std::shared_ptr<Request>& right) {
  return left->turn.arrival < right->turn.arrival;
}

}  // namespace

Scheduler::Scheduler(const BackendConfig& config, std::span<const int> windows, PromptPace pace,
                     PagePool::Grow grow, Drafter* drafter, DraftPolicy policy)
    : max_rows_(config.max_rows),
      pace_(std::move(pace)),
      pool_(config, std::move(grow)),
      drafter_(drafter),
      policy_(policy) {
  slots_.reserve(config.slots);
  for (int slot = 0; slot < config.slots; ++slot)
    slots_.push_back({slot, {pool_, windows, config}});
  running_.reserve(config.slots);
  admissions_.reserve(config.slots);
  segments_.reserve(config.slots);
  requests_.reserve(config.slots);
  drafts_.reserve(config.slots);
  outputs_.reserve(config.max_rows);
  for (auto& recipients : recipients_) recipients.reserve(config.slots);
}

void Scheduler::enqueue(RequestQueue& arrivals) {
  for (const auto& request : arrivals) request->turn.arrival = ++arrivals_;
  reshuffled_ |= !arrivals.empty();
  waiting_.splice(waiting_.end(), arrivals);
}

std::span<const Scheduler::Admission> Scheduler::admit() {
  retire();
  admissions_.clear();
  if (waiting_.empty()) return {};
  const int capacity = pool_.capacity();
  int promised = pages_promised();

  const int most_passed = std::exchange(reshuffled_, false) ? kMostPassed : 0;
  int passed = 0;
  bool passed_preempted = false;
  auto free = slots_.begin();
  for (auto next = waiting_.begin(); next != waiting_.end() && passed <= most_passed;) {
    const auto place = next++;
    Request& request = **place;
    if (request.ended()) {
      waiting_.erase(place);
      continue;
    }
    free = std::find_if(free, slots_.end(), [](auto& slot) { return slot.holder.empty(); });
    if (free == slots_.end() || !pool_.make_room_for_slot(free->slot)) break;

    prepare(*free, request);
    // Pages are running out, so a request that may outgrow its room would only be preempted too.
    const int wanted = passed_preempted ? free->state.pages_wanted(request.task().rows())
                                        : pages_promised(*free, request.task());
    // The first in line may count on the pages of those who have passed it.
    if (pool_.held() + promised + wanted > capacity &&
        (passed > 0 || pages_of_older(request) + free->state.pages_held() + wanted > capacity)) {
      free->state.release();
      passed_preempted |= request.turn.preempted;
      ++passed;
      continue;
    }
    promised += wanted;
    const auto is_younger = [&](auto* each) { return is_older(*place, each->holder.front()); };
    running_.insert(std::ranges::find_if(running_, is_younger), &*free);
    free->holder.splice(free->holder.end(), waiting_, place);
    free->draft = {};
    if (drafter_ != nullptr) drafter_->open(free->slot);
    admissions_.push_back({free->slot, &request});
  }
  return admissions_;
}

// A step that ran ahead of a stop or a cancel still writes to the sequence's slot and pages.
void Scheduler::retire() {
  const auto retired = std::erase_if(running_, [&](Sequence* sequence) {
    if (!sequence->request().ended() || sequence->last_step > finished_) return false;
    sequence->state.release();
    sequence->holder.clear();
    return true;
  });
  reshuffled_ |= retired > 0;
}

void Scheduler::prepare(Sequence& sequence, const Request& request) {
  const Task& task = request.task();
  sequence.first_output = request.next_result_row();
  sequence.known_rows =
      std::min(task.prompt_size() + static_cast<int>(request.generated().size()), task.rows());
  sequence.position = sequence.state.start(task.reusable_prompt(sequence.first_output), task.salt);
  sequence.last_step = 0;
}

int Scheduler::pages_promised(const Sequence& sequence, const Task& task) {
  const int end = std::max(sequence.known_rows, sequence.position) + kHeadroomTokens;
  return sequence.state.pages_wanted(std::min(end, task.rows()));
}

int Scheduler::pages_promised() const {
  int pages = 0;
  for (const Sequence* sequence : running_) pages += pages_promised(*sequence, sequence->task());
  return pages;
}

// Held and promised. A page that several share counts for each.
int Scheduler::pages_of_older(const Request& request) const {
  int pages = 0;
  for (const Sequence* sequence : running_) {
    if (sequence->request().turn.arrival > request.turn.arrival) break;
    pages += sequence->state.pages_held() + pages_promised(*sequence, sequence->task());
  }
  return pages;
}

// False if the sequence must wait for the steps in flight, or has itself been preempted.
bool Scheduler::make_room(Sequence& sequence, int end) {
  while (!sequence.state.grow(end)) {
    if (steps_in_flight() > 0) {
      awaited_ = started_ + 1;
      return false;
    }
    preempt_youngest();
    if (sequence.holder.empty()) return false;
  }
  return true;
}

// A step takes the oldest first, so this one has no rows in the step that is being started.
void Scheduler::preempt_youngest() {
  Sequence& sequence = *running_.back();
  running_.pop_back();
  if (sequence.last_step > 0) {
    sequence.request().turn.preempted = true;
    ++preemptions_;
  }
  sequence.state.release();
  waiting_.merge(sequence.holder, is_older);
  reshuffled_ = true;
}

ScheduledStep Scheduler::start_step() {
  segments_.clear();
  requests_.clear();
  outputs_.clear();
  Rollback rollback;
  if (steps_in_flight() > 0) {
    if (awaited_ > finished_) return {};
    for (const Recipient& each : recipients_[finished_ % kMaxStepsInFlight]) {
      if (each.guesses == 0) continue;
      if (needs_hits(*each.sequence)) return {};
      rollback.steps_back = 1;
    }
  }
  const int decoding = choose_decoding();
  const int guesses = choose_drafts(decoding);
  if (steps_in_flight() > 0 && guesses > 0 && !drafter_->traits.trained) return {};
  awaited_ = 0;
  recipients_[started_ % kMaxStepsInFlight].clear();
  step_ = {
      .spare_rows = max_rows_ - decoding - guesses,
      .rows = max_rows_ - decoding - guesses,
      .longest_backlog = std::numeric_limits<int>::max(),
      .paced = decoding > 0,
  };
  for (size_t index = 0; index < running_.size(); ++index) {
    Sequence& sequence = *running_[index];
    if (sequence.request().ended() || sequence.position == sequence.task().rows()) continue;
    if (sequence.backlog() > 0) {
      add_backlog(sequence, std::span(running_).subspan(index + 1));
    } else if (!sequence.rests) {
      add_decode(sequence);
    }
  }
  if (!segments_.empty()) ++started_;
  return {{segments_, outputs_, rollback}, requests_};
}

// Gives their number. Decoding beside a prompt reads the weights again and slows the prompt, so a
// request rests while its caller also waits for a later one that has a backlog.
int Scheduler::choose_decoding() {
  int count = 0;
  int64_t next_with_backlog = std::numeric_limits<int64_t>::max();
  for (auto each = running_.rbegin(); each != running_.rend(); ++each) {
    Sequence& sequence = **each;
    const auto& turn = sequence.request().turn;
    sequence.rests = next_with_backlog <= turn.arrival + turn.awaited_after;
    if (sequence.backlog() > 0) next_with_backlog = turn.arrival;
    count += sequence.backlog() <= 0 && !sequence.rests ? 1 : 0;
  }
  return count;
}

// Whether a step in flight draws its next token.
bool Scheduler::is_drawing(const Sequence& sequence) const {
  return sequence.last_step > finished_ && sequence.backlog() <= 0;
}

// Unless its next draw needs a mask that it does not have yet.
bool Scheduler::may_decode(const Sequence& sequence) const {
  const Task& task = sequence.task();
  return !task.changes_mask_at(sequence.position + 1 - task.prompt_size()) ||
         (!is_drawing(sequence) && !sequence.request().awaits_mask());
}

// Gives the number of guesses. Those of lookup are too seldom right to be worth more than a few
// rows. Others leave half of the step to prompts.
int Scheduler::choose_drafts(int decoding) {
  if (drafter_ == nullptr) return 0;
  const int rows = drafter_->traits.trained ? (max_rows_ - decoding) / 2
                                            : kDecodeRows - static_cast<int>(running_.size());
  const int longest = pool_.state_pages() > 0 ? kMaxGuesses : kMaxDraftTokens;
  drafts_.clear();
  for (Sequence* sequence : running_) {
    DraftChoice& draft = sequence->draft;
    const Task& task = sequence->task();
    draft.most = draft.guesses = 0;
    if (rows <= 0 || sequence->backlog() > 0 || sequence->rests || sequence->request().ended())
      continue;
    const int most = task.most_drafted_after(sequence->position + 1 - task.prompt_size());
    if (most <= 0 || !may_decode(*sequence)) continue;
    draft.most =
        std::min({most, longest, drafter_->available(sequence->slot, sequence->request())});
    if (draft.most > 0) drafts_.push_back(&draft);
  }
  return policy_.choose(drafts_, decoding, rows);
}

void Scheduler::add_decode(Sequence& sequence) {
  if (!may_decode(sequence)) return;
  const int guesses = sequence.draft.guesses;
  // A draft is not worth a preemption.
  if (guesses == 0 || !sequence.state.grow(std::min(sequence.position + drafter_->reach(guesses),
                                                    sequence.task().rows()))) {
    if (add_segment(sequence, {&kSampledToken, 1}) && sequence.draft.most > 0)
      policy_.passed_over(sequence.draft);
    return;
  }
  add_segment(sequence, drafter_->rows(sequence.slot, sequence.request(), guesses));
}

// Whether its next round depends on the draft in flight by more than a Rollback. Lookup searches
// the tokens, and near a limit the hits decide how long a draft may be.
bool Scheduler::needs_hits(const Sequence& sequence) const {
  const Task& task = sequence.task();
  return !drafter_->traits.trained || task.keeps_draft_logits ||
         task.most_drafted_after(sequence.position + 1 - task.prompt_size()) < task.most_drafted ||
         sequence.position + drafter_->reach(task.most_drafted) > task.rows();
}

// Backlogs go in turn, so that prompts with one prefix compute it once. But one leaves half of
// what is left of the step to any behind it that are at most half as long.
void Scheduler::add_backlog(Sequence& sequence, std::span<Sequence* const> younger) {
  if (step_.rows <= 0 || sequence.backlog() > step_.longest_backlog) return;
  Request& request = sequence.request();
  const Task& task = request.task();
  SequenceState& state = sequence.state;
  if (sequence.last_step == 0) {
    prepare(sequence, request);  // more may be cached by now
    if (std::ranges::any_of(segments_, [&](auto& each) { return state.restores_from(each); }))
      return;
  }

  const int shorter = sequence.backlog() / 2;
  const auto is_shorter = [&](auto* each) {
    return each->backlog() > 0 && each->backlog() <= shorter;
  };
  const bool in_prompt = sequence.position < task.prompt_size();
  const int chunk = in_prompt ? state.chunk() : 1;
  const int paced_rows =
      std::max(pace_.rows_at(sequence.position, in_prompt ? task.prompt_kind : RowKind::kGenerated),
               2 * chunk);  // so that half of the step is still a chunk
  const auto whole_step = [&] {
    return step_.paced ? std::min(paced_rows, step_.spare_rows) : step_.spare_rows;
  };
  int rows = ceil_div(step_.rows * whole_step(), step_.spare_rows);
  if (sequence.backlog() > rows && std::ranges::any_of(younger, is_shorter)) {
    step_.paced = true;
    rows = ceil_div(step_.rows * whole_step(), 2 * step_.spare_rows);
  }
  rows = std::min(std::max(rows, chunk), step_.rows);
  if (sequence.backlog() > rows) step_.longest_backlog = shorter;

  const int first = sequence.position;
  const int ready = sequence.known_rows - (request.awaits_mask() ? 1 : 0);
  const int last = std::min(sequence.known_rows, in_prompt ? task.prompt_size() : ready);
  int end = std::min({first + rows, ready, last, state.reach(first)});
  if (end < last) end -= end % chunk;
  const auto tokens = in_prompt ? std::span(task.prompt).subspan(first)
                                : request.generated().subspan(first - task.prompt_size());
  if (end == first || !add_segment(sequence, tokens.first(end - first))) return;
  step_.rows -= ceil_div((end - first) * step_.spare_rows, whole_step());
  request.set_cached_tokens(first);
}

// Steps run in their order, and every step that starts also runs. So a page is as good as written
// once its rows are in a step, and even a later prompt of that step may reuse it. Snapshots take
// only pages that no request has been promised.
void Scheduler::offer(Sequence& sequence, int end) {
  const int spare =
      pool_.state_pages() > 0 ? pool_.capacity() - pool_.held() - pages_promised() : 0;
  sequence.state.offer(std::span(sequence.task().prompt).first(end), spare);
}

bool Scheduler::add_segment(Sequence& sequence, std::span<const int32_t> tokens) {
  const int first = sequence.position;
  const int end = first + static_cast<int>(tokens.size());
  if (!make_room(sequence, end)) return false;

  const Task& task = sequence.task();
  const size_t outputs_before = outputs_.size();
  for (int position = std::max(first, sequence.first_output); position < end; ++position) {
    outputs_.push_back({static_cast<int>(segments_.size()), position - first,
                        task.target_at(position), sequence.request().logits_row(position)});
  }
  const bool in_prompt = first < task.prompt_size();
  if (in_prompt && task.shares_pages) offer(sequence, end);
  const bool decodes = sequence.backlog() <= 0;
  const int guesses = decodes ? end - first - 1 : 0;
  segments_.push_back({sequence.slot, in_prompt ? task.prompt_kind : RowKind::kGenerated, first,
                       tokens, sequence.state.tables(), guesses,
                       sequence.state.advance(end - guesses), step_.batch_rows});
  step_.batch_rows += end - first;
  requests_.push_back(&sequence.request());
  recipients_[started_ % kMaxStepsInFlight].push_back(
      {&sequence, end, outputs_.size() - outputs_before, guesses, decodes});
  sequence.position = end;
  sequence.last_step = started_ + 1;
  return true;
}

void Scheduler::finish_step(std::span<const RowResult> results, double seconds) {
  int decoding = 0;
  int guesses = 0;
  bool has_backlog = false;
  for (const Recipient& recipient : recipients_[finished_++ % kMaxStepsInFlight]) {
    deliver(recipient, results.first(recipient.results));
    results = results.subspan(recipient.results);
    decoding += recipient.decodes ? 1 : 0;
    guesses += recipient.guesses;
    has_backlog |= !recipient.decodes;
  }
  // A drafter reads a step's prompts while the next one is being timed.
  const bool follows_backlog = std::exchange(had_backlog_, has_backlog);
  policy_.observe(decoding, guesses, has_backlog || follows_backlog ? 0 : seconds);
}

// A drafted row counts only if it was given the token that the row before it drew. If the next step
// has the sequence too, the back end has moved those rows back by the misses.
void Scheduler::deliver(const Recipient& recipient, std::span<const RowResult> results) {
  Sequence& sequence = *recipient.sequence;
  const int guesses = recipient.guesses;
  const int hits = guesses > 0 ? results.front().hits : 0;
  const int misses = guesses - hits;
  const bool runs_ahead = sequence.last_step > finished_;
  if (guesses > 0 && !sequence.request().ended()) {
    sequence.request().count_drafted(guesses);
    drafted_ += guesses;
    speculated_ += hits;
    drafter_->learn(sequence.slot, hits, guesses);
    policy_.learn(sequence.draft, hits, guesses);
    sequence.position -= misses;
    runs_ahead ? sequence.state.move_back(misses) : sequence.state.roll_back(sequence.position);
  }
  for (int row = 0; row < std::ssize(results) - misses; ++row) {
    sequence.request().accept(results[row], /*speculated=*/row > 0 && row <= hits);
  }
  const int moved_back = std::exchange(sequence.moved_back, runs_ahead ? misses : 0);
  sequence.state.commit(recipient.end - moved_back - misses);
}

EngineStats Scheduler::stats() const {
  return {.running = static_cast<int>(running_.size()),
          .waiting = static_cast<int>(waiting_.size()),
          .kv_cache_tokens_used = int64_t{pool_.held()} * kPageTokens,
          .kv_cache_tokens_allocated = int64_t{pool_.size()} * kPageTokens,
          .preemptions = preemptions_,
          .drafted_tokens = drafted_,
          .speculated_tokens = speculated_};
}

void Scheduler::end_all(const std::exception_ptr& error) {
  for (const Sequence* sequence : running_) sequence->request().fail_with(error);
  for (const auto& request : waiting_) request->fail_with(error);
}

}  // namespace warpfuse
