// Collects a batch for one of a drafter's plans, and runs it when it is full or complete.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/speculation/drafter.h"

namespace warpfuse {

// Calls `visit(segment, request)` for each segment of the step that verifies a draft of more than
// `index` tokens.
template <class Visitor>
void for_each_draft(const ScheduledStep& step, int index, Visitor visit) {
  for (size_t each = 0; each < step.segments.size(); ++each) {
    if (step.segments[each].guesses > index) visit(step.segments[each], *step.requests[each]);
  }
}

int longest_draft(const ScheduledStep& step);

// The token before the one at `index` of a draft.
constexpr int32_t token_before(int index) {
  return index == 0 ? kSampledToken : drafted_token(index - 1);
}

class DraftBatch {
 public:
  DraftBatch(int plan, int max_rows);

  Rollback rollback;  // of the batches that it runs

  int room() const { return max_rows_ - static_cast<int>(tokens_.size()); }

  // Adds rows of the sequence that `like` belongs to, and gives their tokens to be filled in. What
  // has been collected runs first if they do not fit.
  struct Rows {
    RowKind kind = RowKind::kGenerated;
    int position = 0;
    int count = 1;
    int exchange_row = 0;
  };
  std::span<int32_t> add(Backend& backend, const Segment& like, Rows rows);

  // Has one of the latest segment's rows draw the token at `index` of the draft that `verifying`
  // is to check.
  void draw(int row, int index, const Segment& verifying, Request& request);

  // Has the head run on such a row, for a plan that draws nothing.
  void keep_logits(int row);

  void run(Backend& backend);

 private:
  const int plan_;
  const int max_rows_;
  std::vector<int32_t> tokens_;
  std::vector<Segment> segments_;
  std::vector<Output> outputs_;
};

}  // namespace warpfuse
