// Decides what each step runs. It knows requests, slots and positions, and no tensor or thread.
#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "model/backend.h"
#include "runtime/prompt_pace.h"
#include "runtime/request.h"
#include "runtime/sequence_state.h"
#include "runtime/speculation/draft_policy.h"

namespace warpfuse {

// A list, so that requests pass from one queue to the next without allocating.
using RequestQueue = std::list<std::shared_ptr<Request>>;

// Older requests come first. A request takes pages as it goes, and when they run out the youngest
// is preempted, to be replayed later. So younger ones may go ahead of one that does not fit yet,
// and cannot starve it. Only the constructor and the pool's growth allocate.
class Scheduler {
 public:
  // config.max_rows must exceed config.slots by a chunk. `windows` has that of each cache group.
  Scheduler(const BackendConfig& config, std::span<const int> windows, PromptPace pace,
            PagePool::Grow grow, Drafter* drafter = nullptr, DraftPolicy policy = {});

  // Takes the requests out of `arrivals`. Each must fit the context and the pool's limit.
  void enqueue(RequestQueue& arrivals);

  struct Admission {
    int slot;
    Request* request;
  };
  // Frees what ended requests held, and moves waiting ones in. The caller opens their slots.
  std::span<const Admission> admit();

  // Calls visit(slot, request) for each admitted request.
  template <class Visitor>
  void for_each_running(const Visitor& visit) {
    for (const Sequence* sequence : running_) visit(sequence->slot, sequence->holder.front());
  }

  // The next step, valid until the next call. It has no segments if there is nothing to start, or
  // if a draft or a preemption needs the results of the steps in flight first.
  ScheduledStep start_step();

  // Hands out the results of the oldest step in flight, which took so long.
  void finish_step(std::span<const RowResult> results, double seconds = 0);

  // Ends every request with `error`.
  void end_all(const std::exception_ptr& error);

  int steps_in_flight() const { return static_cast<int>(started_ - finished_); }
  bool idle() const { return waiting_.empty() && running_.empty(); }
  EngineStats stats() const;  // in which each page counts as kPageTokens tokens

 private:
  struct Sequence {
    int slot;
    SequenceState state;
    RequestQueue holder;    // of its request; empty while the slot is free
    int known_rows = 0;     // those of the prompt, and of the tokens generated before a preemption
    int first_output = 0;   // the position of the first row whose result the request lacks
    int position = 0;       // of the next row to start, if the guesses in flight are all right
    int moved_back = 0;     // rows by which a Rollback has moved its segment in flight
    int64_t last_step = 0;  // the latest with rows of this sequence, counting from 1
    bool rests = false;     // it could decode, but sits this step out
    DraftChoice draft;

    Request& request() const { return *holder.front(); }
    const Task& task() const { return request().task(); }
    int backlog() const { return known_rows - position; }  // positive until it decodes
  };

  // Who gets the results of a segment's outputs.
  struct Recipient {
    Sequence* sequence;
    int end;  // the position after the segment
    size_t results;
    int guesses;
    bool decodes;  // and has no backlog
  };

  void retire();
  static void prepare(Sequence& sequence, const Request& request);
  static int pages_promised(const Sequence& sequence, const Task& task);
  int pages_promised() const;
  int pages_of_older(const Request& request) const;
  bool make_room(Sequence& sequence, int end);
  void preempt_youngest();

  int choose_decoding();
  bool is_drawing(const Sequence& sequence) const;
  bool may_decode(const Sequence& sequence) const;
  int choose_drafts(int decoding);
  void add_decode(Sequence& sequence);
  bool needs_hits(const Sequence& sequence) const;
  void add_backlog(Sequence& sequence, std::span<Sequence* const> younger);
  bool add_segment(Sequence& sequence, std::span<const int32_t> tokens);
  void offer(Sequence& sequence, int end);
  void deliver(const Recipient& recipient, std::span<const RowResult> results);

  const int max_rows_;
  const PromptPace pace_;
  PagePool pool_;
  Drafter* const drafter_;  // null if nothing is drafted
  DraftPolicy policy_;
  RequestQueue waiting_;  // the oldest first
  std::vector<Sequence> slots_;
  std::vector<Sequence*> running_;  // the oldest first
  std::vector<Admission> admissions_;
  bool reshuffled_ = false;  // a request has come or gone since the queue was last searched
  int64_t arrivals_ = 0;
  int64_t preemptions_ = 0;
  int64_t drafted_ = 0, speculated_ = 0;  // tokens

  int64_t started_ = 0;
  int64_t finished_ = 0;
  int64_t awaited_ = 0;       // no step starts before this one has finished
  bool had_backlog_ = false;  // in the step that finished last

  // What is left of the step that is being started.
  struct {
    int spare_rows = 0;       // at its start, beside one for each sequence that decodes
    int rows = 0;             // of those; a row that the pace makes dear counts as several
    int batch_rows = 0;       // that its segments have so far
    int longest_backlog = 0;  // that may still get rows
    bool paced = false;
  } step_;
  std::vector<Segment> segments_;
  std::vector<Request*> requests_;  // by segment
  std::vector<Output> outputs_;
  std::vector<DraftChoice*> drafts_;  // of the sequences that could have one
  std::array<std::vector<Recipient>, kMaxStepsInFlight> recipients_;
};

}  // namespace warpfuse
