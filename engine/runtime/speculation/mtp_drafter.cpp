// Drafts with a model's MTP head, a token at a time. Behind each step the head's cache gets that
// step's rows, from the model's own hidden states. The state of a sequence's last good row stays in
// the exchange until the next step, whose draft starts from it.
#include <vector>

#include "runtime/speculation/draft_batch.h"

namespace warpfuse {
namespace {

class MtpDrafter final : public Drafter {
 public:
  MtpDrafter(const Plan& plan, const BackendConfig& config)
      : Drafter({.trained = true, .cost_per_token = share_of_weights(plan, kDraftPlan)}),
        states_(config.slots),
        following_(kDraftPlan, config.max_rows) {}

  int available(int slot, const Request& /*request*/) override {
    return states_[slot].step == steps_ ? kMaxDraftTokens : 0;
  }

  void submit(const ScheduledStep& step, Backend& backend) override {
    const int longest = longest_draft(step);
    for (int index = 0; index < longest; ++index) draw(step, index, backend);
    backend.submit(step);
    ++steps_;
    for (size_t each = 0; each < step.segments.size(); ++each) {
      follow(step.segments[each], *step.requests[each], backend);
    }
    following_.run(backend);
  }

  void learn(int slot, int hits, int /*guesses*/) override { states_[slot].exchange_row += hits; }

 private:
  struct HiddenState {
    int64_t step = -1;  // that left it
    int exchange_row = 0;
  };

  // Each row replaces the state that it read by its own.
  void draw(const ScheduledStep& step, int index, Backend& backend) {
    for_each_draft(step, index, [&](const Segment& segment, Request& request) {
      const DraftBatch::Rows row{.position = segment.position + index - 1,
                                 .exchange_row = states_[segment.slot].exchange_row};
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
    states_[segment.slot] = {steps_, segment.exchange_row + count - segment.guesses - 1};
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
  DraftBatch following_;
  DraftBatch drawing_{kDraftPlan, kDecodeRows};
};

}  // namespace

std::unique_ptr<Drafter> make_mtp_drafter(const Plan& plan, const BackendConfig& config) {
  return std::make_unique<MtpDrafter>(plan, config);
}

}  // namespace warpfuse
