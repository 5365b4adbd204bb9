// Drafts with a smaller model, a token at a time. It reads each prompt with the model, since the
// prefix cache may pass those pages on. It reads generated tokens only when it next drafts, so it
// costs nothing while drafts do not pay.
#include <algorithm>
#include <optional>
#include <vector>

#include "runtime/speculation/draft_batch.h"

namespace warpfuse {
namespace {

// A sequence's lag is the number of its rows that the drafter's cache lacks.
constexpr int kShortLag = 3;  // the most that is made up in the same pass as the anchor
constexpr int kLongLag = 64;  // beyond this, only one sequence catches up in a step

class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(const Plan& plan, const BackendConfig& config)
      : Drafter({.trained = true, .cost_per_token = share_of_weights(plan, kDraftPlan)}),
        cached_(config.slots),
        in_flight_(config.slots),
        reading_(kDraftPlan, config.max_rows) {}

  void open(int slot) override { in_flight_[slot] = 0; }

  // Sequences catch up in turn, so that no step stalls the others for long.
  int available(int slot, const Request& request) override {
    if (request.history().size() - cached_[slot] <= kLongLag) return kMaxDraftTokens;
    catching_up_ = catching_up_.value_or(slot);
    return catching_up_ == slot ? kMaxDraftTokens : 0;
  }

  void submit(const ScheduledStep& step, Backend& backend) override {
    catching_up_.reset();
    catch_up(step, backend);
    drawing_.rollback = step.rollback;
    const int longest = longest_draft(step);
    for (int index = 0; index < longest; ++index) draw(step, index, backend);
    backend.submit(step);
    read_prompts(step, backend);
  }

  // After a draft that was all right, it has not read the last guess, unless it has drafted again.
  void learn(int slot, int hits, int guesses) override {
    const int misses = guesses - hits;
    cached_[slot] -= --in_flight_[slot] > 0 ? misses : std::max(misses - 1, 0);
  }

 private:
  // The last two tokens may be in flight.
  void read(DraftBatch& batch, Backend& backend, const Segment& segment, const Request& request,
            RowKind kind, int end) {
    int& position = cached_[segment.slot];
    for (int32_t& token : batch.add(backend, segment, {kind, position, end - position})) {
      const int32_t unseen = position == segment.position ? kSampledToken : kPreviousToken;
      token = position < request.history().size() ? request.history()[position] : unseen;
      ++position;
    }
  }

  void catch_up(const ScheduledStep& step, Backend& backend) {
    for_each_draft(step, 0, [&](const Segment& segment, const Request& request) {
      const int& cached = cached_[segment.slot];
      while (segment.position - cached > kShortLag) {
        if (reading_.room() == 0) reading_.run(backend);
        read(reading_, backend, segment, request, RowKind::kPrompt,
             std::min(segment.position, cached + reading_.room()));
      }
    });
    reading_.run(backend);
  }

  void draw(const ScheduledStep& step, int index, Backend& backend) {
    for_each_draft(step, index, [&](const Segment& segment, Request& request) {
      int& cached = cached_[segment.slot];
      const int row = segment.position + index - cached;
      if (index == 0) {
        ++in_flight_[segment.slot];
        read(drawing_, backend, segment, request, RowKind::kGenerated, segment.position + 1);
      } else {
        drawing_.add(backend, segment, {.position = cached++}).front() = token_before(index);
      }
      drawing_.draw(row, index, segment, request);
    });
    drawing_.run(backend);
  }

  void read_prompts(const ScheduledStep& step, Backend& backend) {
    for (size_t each = 0; each < step.segments.size(); ++each) {
      const Segment& segment = step.segments[each];
      const Request& request = *step.requests[each];
      if (segment.position >= request.task().prompt_size() || !request.task().feeds_drafter())
        continue;
      cached_[segment.slot] = segment.position;
      read(reading_, backend, segment, request, segment.kind,
           segment.position + static_cast<int>(segment.tokens.size()));
    }
    reading_.run(backend);
  }

  std::vector<int> cached_;         // by slot: the position of the first row that its cache lacks
  std::vector<int> in_flight_;      // by slot: its drafts
  std::optional<int> catching_up_;  // the slot that may make up a long lag in the next step
  DraftBatch reading_;
  DraftBatch drawing_{kDraftPlan, kDecodeRows};
};

}  // namespace

std::unique_ptr<Drafter> make_model_drafter(const Plan& plan, const BackendConfig& config) {
  return std::make_unique<ModelDrafter>(plan, config);
}

}  // namespace warpfuse
