// When recurrent states are written. No GPU is needed; tests/backend holds the results to the bit.
#include "cuda/runtime/state_writes.h"

#include <gmock/gmock.h>

#include <array>

namespace warpfuse::cuda {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr int kWide = 12;

class StateWritesTest : public testing::Test {
 protected:
  // Runs a step as the kernel would, and tells which of the first `slots` sequences were written.
  std::vector<bool> step(int slots, int rows = 1, Rollback rollback = {}) {
    const std::vector<int32_t> tokens(rows);
    std::vector<Segment> segments;
    for (int slot = 0; slot < slots; ++slot) segments.push_back({.slot = slot, .tokens = tokens});

    std::vector<bool> written;
    for (const Segment& segment : segments) {
      int& position = positions_[segment.slot];
      Row row{.position = position,
              .slot = segment.slot,
              .absorbed = position,
              .first_guess = position + rows};
      writes_.adjust(row, segment, {segments, {}, rollback});
      EXPECT_EQ(row.absorbed, absorbed_[segment.slot]);
      position += rows;
      EXPECT_THAT(row.first_guess, testing::AnyOf(row.absorbed, position));
      absorbed_[segment.slot] = row.first_guess;
      written.push_back(row.first_guess == position);
    }
    return written;
  }

  StateWrites writes_{kWide};
  std::array<int, kWide> positions_{}, absorbed_{};
};

TEST_F(StateWritesTest, AWideBatchTakesTurns) {
  std::array<int, kWide> counts{};
  for (int index = 0; index < 4 * StateWrites::kPeriod; ++index) {
    const std::vector<bool> written = step(kWide);
    EXPECT_EQ(std::ranges::count(written, true), kWide / StateWrites::kPeriod);
    for (int slot = 0; slot < kWide; ++slot) counts[slot] += written[slot] ? 1 : 0;
  }
  EXPECT_THAT(counts, Each(4));
}

TEST_F(StateWritesTest, OtherStepsWriteWhatWasDeferred) {
  step(kWide);
  EXPECT_THAT(step(StateWrites::kLeastSequences - 1), Each(true));
  step(kWide);
  EXPECT_THAT(step(kWide, /*rows=*/2), Each(true));
  step(kWide);
  EXPECT_THAT(step(kWide, /*rows=*/1, {.steps_back = 1}), Each(true));
}

TEST_F(StateWritesTest, ANewSequenceOwesNothing) {
  ASSERT_FALSE(step(kWide)[1]);
  writes_.open(1);
  positions_[1] = absorbed_[1] = 40;
  EXPECT_THAT(step(2), ElementsAre(true, true));
}

}  // namespace
}  // namespace warpfuse::cuda
