// Decides what each step runs. It knows requests, slots and pages, and no tensor or thread.
#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "model/backend.h"
#include "runtime/page_pool.h"
#include "runtime/request.h"

namespace warpfuse {

// A list, so that requests pass from one queue to the next without allocating.
using RequestQueue = std::list<std::shared_ptr<Request>>;

// First come, first served. A request is admitted with all the pages it can need, so none is ever
// preempted. Only the constructor allocates.
class Scheduler {
 public:
  // config.max_rows must be at least config.slots.
  explicit Scheduler(const BackendConfig& config);

  // Takes the requests out of `arrivals`. Each must fit the context and the empty pool.
  void enqueue(RequestQueue& arrivals);

  struct Admission {
    int slot;
    const Task* task;
  };
  // Frees what ended requests held, and moves waiting ones in. The caller opens their slots.
  std::span<const Admission> admit();

  // Calls visit(slot, request) for each admitted request.
  template <class Visitor>
  void for_each_running(const Visitor& visit) {
    for (const int slot : running_) visit(slot, *slots_[slot].request);
  }

  // The next step, valid until the next call. It has no segments if there is nothing to start, or
  // if a draft or a mask needs the results of the steps in flight first.
  Batch start_step();

  // Hands out the results of the oldest step in flight.
  void finish_step(std::span<const RowResult> results);

  // Ends every request with `error`.
  void end_all(const std::exception_ptr& error);

  int steps_in_flight() const { return static_cast<int>(started_ - finished_); }
  bool idle() const { return waiting_.empty() && running_.empty(); }
  int free_pages() const { return pool_.free_pages(); }
  EngineStats stats() const;

 private:
  struct Sequence {
    std::shared_ptr<Request> request;  // null while the slot is free
    HeldPages table;
    bool started = false;
    int position = 0;       // of the next row to start
    int64_t last_step = 0;  // the latest with rows of this sequence, counting from 1
  };

  // Who gets the results of a segment's outputs.
  struct Recipient {
    Sequence* sequence;
    size_t results;
    std::span<const int32_t> draft;  // the tokens of the rows after its first, if they are guesses
  };

  void retire();
  bool is_drawing(const Sequence& sequence) const;
  bool drafts_need_results() const;
  bool masks_need_results() const;
  void add_segment(int slot);
  std::span<const int32_t> prompt_rows(Sequence& sequence);
  std::span<const int32_t> generated_rows(Sequence& sequence);
  void add_outputs(Sequence& sequence, const Segment& segment);
  static void deliver(const Recipient& recipient, std::span<const RowResult> results);

  const int max_rows_;
  const int pages_;
  PagePool pool_;
  RequestQueue waiting_;
  std::vector<Sequence> slots_;
  std::vector<int> running_;  // slots, in order of admission
  std::vector<Admission> admissions_;

  int64_t started_ = 0;
  int64_t finished_ = 0;
  int64_t drafted_ = 0;  // the latest step with a draft
  int rows_left_ = 0;    // in the step that is being started
  int drafts_left_ = 0;
  std::vector<Segment> segments_;
  std::vector<Output> outputs_;
  std::array<std::vector<Recipient>, kMaxStepsInFlight> recipients_;
};

}  // namespace warpfuse
