#include "runtime/speculation/draft_policy.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace warpfuse {
namespace {

// The acceptance rate before any guess has been verified, and the weight of a prior in trials.
constexpr double kUsualAcceptance = 0.75;
constexpr double kPriorTrials = 4;

// Factors of exponential decay.
constexpr double kSequenceDecay = 0.9;      // of a sequence's trials, at each of its drafts
constexpr double kOverallDecay = 0.99;      // of all sequences' trials, at each draft
constexpr double kPassedOverDecay = 0.995;  // of both, at each step that could have had a draft
constexpr double kCorrectionDecay = 0.999;  // at each plain step

// A correction starts here and returns here, so that drafts which might pay get measured.
constexpr double kHopefulCorrection = 0.5;

// Drafts must promise this gain, since the estimates are noisy.
constexpr double kLeastGain = 1.05;

// A plain step is timed after this many drafts at the latest, or sooner if the batch has changed.
constexpr int kLongestInterval = 64;
constexpr int kIntervalAfterChange = 16;

}  // namespace

double Acceptance::estimate(double prior) const {
  return (hits + kPriorTrials * prior) / (trials + kPriorTrials);
}

void Acceptance::add(int right, int guesses, double decay) {
  fade(decay);
  hits += right;
  trials += std::min(right + 1, guesses);
}

DraftPolicy::DraftPolicy(const DrafterTraits& drafter, double cost_of_row)
    : adapts_(true), drafter_(drafter), cost_of_row_(cost_of_row) {
  corrections_.fill(kHopefulCorrection);
}

// Of `rows_each` rows for each sequence, if the drafter were as large as the model. Its passes have
// at most kDecodeRows rows.
double DraftPolicy::cost_of_drafting(int decoding, int rows_each) const {
  const int passes = ceil_div(decoding, kDecodeRows / rows_each);
  return (passes - 1 + cost_of_rows(decoding * rows_each - passes + 1)) / cost_of_rows(decoding);
}

double DraftPolicy::cost_of_round(int decoding) const {
  return drafter_.cost_per_round * cost_of_drafting(decoding, drafter_.rows_per_round);
}

double DraftPolicy::cost_of_guess(int decoding) const {
  return cost_of_row_ / cost_of_rows(decoding) +
         drafter_.cost_per_token * cost_of_drafting(decoding, 1) / decoding;
}

// A server's batch changes all the time.
bool DraftPolicy::is_like_plain_step(int decoding) const {
  return std::abs(decoding - plain_step_.decoding) <= decoding / 8;
}

double& DraftPolicy::correction(int decoding) {
  return corrections_[std::bit_width(static_cast<unsigned>(decoding))];
}

bool DraftPolicy::plain_step_is_due(int decoding) const {
  return plain_step_.rounds_since >= plain_step_.interval ||
         (!is_like_plain_step(decoding) && plain_step_.rounds_since >= kIntervalAfterChange);
}

// A guess pays if its chance of counting is more than the tokens that its time would otherwise
// give. That rate depends on the choice, so the two are found by fixed-point iteration.
int DraftPolicy::choose(std::span<DraftChoice* const> choices, int decoding,
                        int most_guesses) const {
  double hits = 0;
  if (!adapts_) return fill(choices, most_guesses, /*least_chance=*/0, hits);
  if (choices.empty() || plain_step_is_due(decoding)) return fill(choices, 0, 0, hits);

  const double factor = corrections_[std::bit_width(static_cast<unsigned>(decoding))];
  const double cost = factor * cost_of_guess(decoding);
  double rate = decoding;  // in tokens for the time of a plain step
  int guesses = 0;
  for (int iteration = 0; iteration < 3; ++iteration) {
    guesses = fill(choices, most_guesses, cost * std::max<double>(rate, decoding), hits);
    rate = (decoding + hits) / (1 + factor * cost_of_round(decoding) + cost * guesses);
  }
  return rate >= kLeastGain * decoding ? guesses : fill(choices, 0, 0, hits);
}

// Every sequence gets its first guess before any gets its second.
int DraftPolicy::fill(std::span<DraftChoice* const> choices, int most_guesses, double least_chance,
                      double& expected_hits) const {
  const double prior = of_all_.estimate(kUsualAcceptance);
  for (DraftChoice* choice : choices) choice->guesses = 0;
  expected_hits = 0;
  int guesses = 0;
  for (int before = -1; guesses > before;) {
    before = guesses;
    for (DraftChoice* choice : choices) {
      if (guesses >= most_guesses || choice->guesses == choice->most) continue;
      const double chance = std::pow(choice->acceptance.estimate(prior), choice->guesses + 1);
      if (chance < least_chance) continue;
      expected_hits += chance;
      ++choice->guesses;
      ++guesses;
    }
  }
  return guesses;
}

void DraftPolicy::learn(DraftChoice& choice, int hits, int guesses) {
  choice.acceptance.add(hits, guesses, kSequenceDecay);
  of_all_.add(hits, guesses, kOverallDecay);
}

void DraftPolicy::passed_over(DraftChoice& choice) {
  choice.acceptance.fade(kPassedOverDecay);
  if (!std::exchange(step_passed_over_, true)) of_all_.fade(kPassedOverDecay);
}

// One slow step must not count for much, since anything may hold a thread up.
void DraftPolicy::observe(int decoding, int guesses, double seconds) {
  step_passed_over_ = false;
  if (!adapts_ || decoding == 0) return;
  auto& plain = plain_step_;
  double& factor = correction(decoding);
  const bool comparable = seconds > 0 && is_like_plain_step(decoding);
  seconds /= cost_of_rows(decoding);
  if (guesses == 0) {
    factor = std::lerp(kHopefulCorrection, factor, kCorrectionDecay);
    plain.interval =
        std::clamp(2 * plain.rounds_since, std::max(plain.interval, 2), kLongestInterval);
    plain.rounds_since = 0;
    if (seconds == 0) return;
    plain.seconds =
        comparable ? (plain.seconds + std::min(seconds, 1.5 * plain.seconds)) / 2 : seconds;
    plain.decoding = decoding;
    return;
  }
  ++plain.rounds_since;
  if (!comparable) return;
  const double assumed = cost_of_round(decoding) + guesses * cost_of_guess(decoding);
  const double measured = seconds / plain.seconds - 1;
  const double weight = std::min(assumed * factor, 0.25);  // a small cost is lost in the noise
  factor += weight * (std::clamp(measured / assumed, factor / 4, factor * 4) - factor);
}

}  // namespace warpfuse
