// What guesses a sequence's next tokens, so that one step can verify several. The model draws each
// token as it would have without the guess, so no drafter can change a result.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "model/backend.h"
#include "model/drafter_spec.h"
#include "runtime/request.h"

namespace warpfuse {

// A step of the model.
struct ScheduledStep : Batch {
  std::span<Request* const> requests;  // by segment
};

struct DrafterTraits {
  bool trained = false;
  int usual_tokens = 7;  // the longest draft by default: with its anchor, it fills a GPU's MMA
  // As shares of the model's weights, what it reads for each token of a draft and for any draft.
  double cost_per_token = 0;
  double cost_per_round = 0;
  int rows_per_round = 1;  // of each sequence
};

// One serves all slots. A draft follows its anchor, which is the sequence's latest token. Only the
// constructor allocates.
class Drafter {
 public:
  explicit Drafter(DrafterTraits traits) : traits(traits) {}
  virtual ~Drafter() = default;

  const DrafterTraits traits;

  // The slot has a new sequence.
  virtual void open(int /*slot*/) {}

  // The most tokens that it could draft in the next step.
  virtual int available(int slot, const Request& request) = 0;

  // From the anchor on, the positions that should have pages for such a draft.
  virtual int reach(int guesses) const { return 1 + guesses; }

  // The tokens of the segment that verifies it, until the next call for that slot.
  virtual std::span<const int32_t> rows(int slot, const Request& request, int guesses);

  // Submits the step, between whatever the drafter has to run ahead of it and behind it.
  virtual void submit(const ScheduledStep& step, Backend& backend) = 0;

  // The slot's oldest draft has been verified. A trained drafter may have submitted the next.
  virtual void learn(int /*slot*/, int /*hits*/, int /*guesses*/) {}
};

// Without `spec`, drafts come from lookup. `plan` is the model's.
std::unique_ptr<Drafter> make_drafter(const DrafterSpec* spec, const Plan& plan,
                                      const BackendConfig& config);

// Each is in a file of its own.
std::unique_ptr<Drafter> make_lookup_drafter(const BackendConfig& config);
std::unique_ptr<Drafter> make_model_drafter(const Plan& plan, const BackendConfig& config);
std::unique_ptr<Drafter> make_mtp_drafter(const Plan& plan, const BackendConfig& config);
std::unique_ptr<Drafter> make_dflash_drafter(const DFlashHead& head, const Plan& plan);

// The bits of weights that a row of one of the drafter's plans reads, as a share of the model's.
double share_of_weights(const Plan& model, int plan);

}  // namespace warpfuse
