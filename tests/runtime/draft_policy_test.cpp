// The policy against simulated steps, whose times are computed.
#include "runtime/speculation/draft_policy.h"

#include <gmock/gmock.h>

#include <random>
#include <vector>

namespace warpfuse {
namespace {

struct Simulation {
  int batch = 1;
  double acceptance = 0.8;
  double cost_of_row = 0.04;  // the true one, where the policy starts from 0.04
  DrafterTraits drafter{.trained = true, .cost_per_token = 0.05};

  double time_of_passes(int passes, int rows) const {
    return passes + cost_of_row * (rows - passes);
  }

  double time_with(int guesses) const {
    const double verifying = time_of_passes(1, batch + guesses);
    if (guesses == 0) return verifying;
    const int rows = drafter.rows_per_round;
    return verifying +
           drafter.cost_per_round *
               time_of_passes(ceil_div(batch, kDecodeRows / rows), batch * rows) +
           drafter.cost_per_token * time_of_passes(ceil_div(batch, kDecodeRows), batch) * guesses /
               batch;
  }

  // Tokens a second, relative to plain steps. Each time is off by up to a tenth.
  double gain(DraftPolicy& policy, int steps = 1000) const {
    std::mt19937 random(1);
    std::uniform_real_distribution<double> uniform;
    std::vector choices(batch, DraftChoice{.most = 7});
    std::vector<DraftChoice*> all;
    for (DraftChoice& choice : choices) all.push_back(&choice);

    double tokens = 0, seconds = 0;
    for (int step = 0; step < steps; ++step) {
      const int guesses = policy.choose(all, batch, 1000);
      for (DraftChoice& choice : choices) {
        int hits = 0;
        while (hits < choice.guesses && uniform(random) < acceptance) ++hits;
        choice.guesses > 0 ? policy.learn(choice, hits, choice.guesses)
                           : policy.passed_over(choice);
        tokens += 1 + hits;
      }
      const double time = time_with(guesses);
      policy.observe(batch, guesses, time * (0.9 + 0.2 * uniform(random)));
      seconds += time;
    }
    return tokens / seconds / (batch / time_with(0));
  }

  double gain() const {
    DraftPolicy policy(drafter, 0.04);
    return gain(policy);
  }

  // Of any one length for all drafts.
  double best_gain() const {
    double best = 1, tokens = 1;
    for (int length = 1; length <= 7; ++length) {
      tokens += std::pow(acceptance, length);
      best = std::max(best, tokens * time_with(0) / time_with(length * batch));
    }
    return best;
  }
};

TEST(DraftPolicy, ComesNearTheBestLengthAndLosesLittleWhereNonePays) {
  for (const DrafterTraits& drafter : {DrafterTraits{.cost_per_token = 0.05},
                                       DrafterTraits{.cost_per_round = 0.2, .rows_per_round = 8}}) {
    for (const int batch : {1, 8, 128}) {
      for (const double acceptance : {0.0, 0.3, 0.6, 0.9}) {
        for (const double cost_of_row : {0.01, 0.04, 0.4}) {
          const Simulation run{batch, acceptance, cost_of_row, drafter};
          SCOPED_TRACE(testing::Message() << batch << ' ' << acceptance << ' ' << cost_of_row);
          EXPECT_GT(run.gain(), std::max(0.97, 0.9 * run.best_gain()));
        }
      }
    }
  }
}

TEST(DraftPolicy, DraftsAgainOnceGuessesAreRightAgain) {
  Simulation run{.acceptance = 0};
  DraftPolicy policy(run.drafter, 0.04);
  run.gain(policy);
  run.acceptance = 0.9;
  EXPECT_GT(run.gain(policy, 500), 0.8 * run.best_gain());
}

TEST(DraftPolicy, BadNewsFadesNoFasterInALargeBatch) {
  const auto steps_until_it_drafts = [](int passed_over) {
    DraftPolicy policy(Simulation().drafter, 0.04);
    DraftChoice earlier, fresh{.most = 7};
    for (int round = 0; round < 100; ++round) policy.learn(earlier, 0, 1);
    int steps = 0;
    for (; steps < 5000 && policy.choose(std::array{&fresh}, 1, 7) == 0; ++steps) {
      for (int each = 0; each < passed_over; ++each) policy.passed_over(earlier);
      policy.observe(1, 0, 1);
    }
    return steps;
  };
  EXPECT_THAT(steps_until_it_drafts(1), testing::AllOf(testing::Gt(10), testing::Lt(5000)));
  EXPECT_EQ(steps_until_it_drafts(128), steps_until_it_drafts(1));
}

TEST(DraftPolicy, AFixedLengthNeverBacksOffAndSharesOutTheRows) {
  DraftPolicy policy;
  DraftChoice first{.most = 5}, second{.most = 2}, third{.most = 5};
  const std::array choices{&first, &second, &third};
  for (int round = 0; round < 100; ++round) policy.learn(first, 0, 5);
  EXPECT_EQ(policy.choose(choices, 3, 100), 12);
  EXPECT_EQ(policy.choose(choices, 3, 9), 9);
  EXPECT_THAT((std::array{first.guesses, second.guesses, third.guesses}),
              testing::ElementsAre(4, 2, 3));
}

}  // namespace
}  // namespace warpfuse
