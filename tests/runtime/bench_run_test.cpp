// Which steps `bench` times, seen from a fake device.
#include "cli/bench_run.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "fake_device.h"

namespace warpfuse::cli {
namespace {

using StepRows = FakeModel::StepRows;

void expect_whole_batch_in_timed_steps(FakeModel& model, const BenchRun& bench) {
  Deployment deployment = model.deployment(bench.make_room({.max_batch = 1}));
  bench.prepare(deployment);
  Engine engine(deployment);
  const Completion timed = bench.run(engine, deployment.config, /*seed=*/1);
  ASSERT_EQ(timed.token_ids.size(), 1 + bench.steps);

  // The fake's tokens follow from the prompt, so they show that the last request is the timed one.
  EXPECT_EQ(timed.token_ids, FakeModel::continuation(model.last_prompt, 1 + bench.steps));
  const auto& steps = model.step_rows;
  const auto has_prompt = [](const StepRows& rows) { return rows.prompt > 0; };
  const auto first_timed = std::find_if(steps.rbegin(), steps.rend(), has_prompt).base();
  ASSERT_GE(steps.end() - first_timed, bench.steps);
  EXPECT_THAT(std::vector(first_timed, first_timed + bench.steps),
              testing::Each(testing::Field(&StepRows::generated, bench.batch)));
}

TEST(BenchRun, EveryTimedStepDecodesTheWholeBatchAndNothingElse) {
  for (const bool on_gpu : {false, true}) {
    for (const int batch : {1, 2, 8, 32}) {
      for (const int prompt_tokens : {1, 127, 448}) {
        SCOPED_TRACE(testing::Message() << on_gpu << ", " << batch << " of " << prompt_tokens);
        FakeModel model{.device_name = on_gpu ? "cuda:0" : "cpu", .asynchronous = on_gpu};
        expect_whole_batch_in_timed_steps(model, {batch, prompt_tokens, /*steps=*/3});
      }
    }
  }
}

TEST(BenchRun, EveryRequestHasRoomForItsStateAndItsWindows) {
  for (const int prompt_tokens : {100, 448}) {
    FakeModel model{.windows = {0, 30}, .state_pages = 20};
    expect_whole_batch_in_timed_steps(model, {/*batch=*/32, prompt_tokens, /*steps=*/3});
  }
}

}  // namespace
}  // namespace warpfuse::cli
