// Chooses how many tokens each sequence drafts, for the most tokens a second. It learns how often
// guesses are right, and how much longer a step takes with them than without.
#pragma once

#include <array>
#include <span>

#include "runtime/speculation/drafter.h"

namespace warpfuse {

// How often a guess was right if all before it were. The recent ones count most.
struct Acceptance {
  double hits = 0;
  double trials = 0;

  double estimate(double prior) const;
  void add(int right, int guesses, double decay);
  void fade(double decay) { hits *= decay, trials *= decay; }
};

// Of one sequence.
struct DraftChoice {
  int most = 0;
  int guesses = 0;
  Acceptance acceptance;
};

class DraftPolicy {
 public:
  // Every draft is as long as it may be, up to a number of guesses in all.
  DraftPolicy() = default;
  // Drafts are as long as pays. `cost_of_row` is as in Device.
  DraftPolicy(const DrafterTraits& drafter, double cost_of_row);

  // For a step in which `decoding` sequences have rows. Sets the guesses of those that could draft,
  // and gives their sum.
  int choose(std::span<DraftChoice* const> choices, int decoding, int most_guesses) const;

  void learn(DraftChoice& choice, int hits, int guesses);

  // A sequence took a step without the draft that it could have had. Bad news fades, so that drafts
  // are tried again.
  void passed_over(DraftChoice& choice);

  // A step has run. `seconds` is 0 if it did other work too.
  void observe(int decoding, int guesses, double seconds);

 private:
  // The time of a step, where that of one row is 1.
  double cost_of_rows(int rows) const { return 1 + cost_of_row_ * (rows - 1); }

  // These three are shares of the time of a plain step, which is one without drafts.
  double cost_of_drafting(int decoding, int rows_each) const;
  double cost_of_round(int decoding) const;
  double cost_of_guess(int decoding) const;

  bool is_like_plain_step(int decoding) const;
  double& correction(int decoding);
  int fill(std::span<DraftChoice* const> choices, int most_guesses, double least_chance,
           double& expected_hits) const;
  bool plain_step_is_due(int decoding) const;

  bool adapts_ = false;
  DrafterTraits drafter_;
  double cost_of_row_ = 0;
  Acceptance of_all_;
  bool step_passed_over_ = false;  // so that `of_all_` fades no faster in a large batch
  // By the bit width of the batch: the measured cost of drafts over the assumed one.
  std::array<double, 32> corrections_{};

  struct {
    int decoding = 0;
    double seconds = 0;  // divided by cost_of_rows()
    int rounds_since = 0;
    int interval = 0;  // after which it is timed again
  } plain_step_;
};

}  // namespace warpfuse
