// Drafts with a model's MTP head, a token at a time. Behind each step the head's cache gets that
// step's rows, from the model's own hidden states. The state of a sequence's last good row stays in
// the exchange until the next step, whose draft starts from it.
#include <algorithm>
#include <vector>

#include "runtime/speculation/draft_batch.h"

namespace warpfuse {
namespace {

class MtpDrafter final : public Drafter {
 public:
  MtpDrafter(const Plan& plan, const BackendConfig& config)
      : Drafter({.trained = true, .cost_per_token = share_of_weights(plan, kDraftPlan)}),
        states_(config.slots),
        hits_(config.slots),
        following_(kDraftPlan, config.max_rows) {}

  int available(int slot, const Request& /*request*/) override {
    return states_[slot].step == steps_ ? kMaxDraftTokens : 0;
  }

  void submit(const ScheduledStep& step, Backend& backend) override {
    drawing_.rollback = {step.rollback.steps_back, /*of_exchange_rows=*/true};
    following_.rollback = step.rollback.behind_step();
    const int longest = longest_draft(step);
    for (int index = 0; index < longest; ++index) draw(step, index, backend);
    backend.submit(step);
    ++steps_;
    for (size_t each = 0; each < step.segments.size(); ++each) {
      follow(step.segments[each], *step.requests[each], backend);
    }
    following_.run(backend);
  }

  void learn(int slot, int hits, int /*guesses*/) override { hits_[slot] = hits; }

 private:
  struct HiddenState {
    int64_t step = -1;     // that left it
    int exchange_row = 0;  // if none of that step's guesses is right
    int guesses = 0;
  };

  // Each row replaces the state that it read by its own.
  void draw(const ScheduledStep& step, int index, Backend& backend) {
    for_each_draft(step, index, [&](const Segment& segment, Request& request) {
      const HiddenState& state = states_[segment.slot];
      const int hits = step.rollback.steps_back > 0 ? state.guesses
                                                    : std::min(hits_[segment.slot], state.guesses);
      const DraftBatch::Rows row{.position = segment.position + index - 1,
                                 .exchange_row = state.exchange_row + hits};
      drawing_.add(backend, segment, row).front() = token_before(index);
      drawing_.draw(0, index, segment, request);
    });
    drawing_.run(backend);
  }

  void follow(const Segment& segment, const Request& request, Backend& backend) {
    const Task& task = request.task();
    const bool in_prompt = segment.position < task.prompt_size();
    if (in_prompt ? !task.feeds_drafter() : task.most_drafted == 0) return;

    const auto count = static_cast<int>(segment.tokens.size());
    states_[segment.slot] = {steps_, segment.exchange_row + count - segment.guesses - 1,
                             segment.guesses};
    const std::span<int32_t> next_tokens = following_.add(
        backend, segment, {segment.kind, segment.position, count, segment.exchange_row});
    const TokenHistory history = request.history();
    for (int row = 0; row < count; ++row) {
      const int next = segment.position + row + 1;
      const int32_t drawn = segment.guesses > 0 ? drawn_token(row) : kSampledToken;
      next_tokens[row] = next < history.size() ? history[next] : drawn;
    }
  }

  int64_t steps_ = 0;
  std::vector<HiddenState> states_;  // by slot
  std::vector<int> hits_;            // of each slot's latest verified draft
  DraftBatch following_;
  DraftBatch drawing_{kDraftPlan, kDecodeRows};
};

}  // namespace

std::unique_ptr<Drafter> make_mtp_drafter(const Plan& plan, const BackendConfig& config) {
  return std::make_unique<MtpDrafter>(plan, config);
}

}  // namespace warpfuse
