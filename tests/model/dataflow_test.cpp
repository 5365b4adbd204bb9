// The planner of buffers.
#include "model/dataflow.h"

#include <gmock/gmock.h>

#include <random>

#include "model/plan.h"
#include "support/random_model.h"

namespace warpfuse {
namespace {

size_t width_of(Value value) { return value.width; }

// Each step reads a few of the latest values, and some may overwrite one of them.
Dataflow random_dataflow(std::mt19937& random) {
  Dataflow dataflow{.values = {{7}}};
  for (int step = 0; step < 40; ++step) {
    const auto count = static_cast<ValueId>(dataflow.values.size());
    Access access{.output = count};
    for (unsigned i = random() % 3; i < 3; ++i) {
      access.inputs.push_back(count - 1 - random() % std::min(count, 6));
    }
    if (random() % 2 == 0) access.in_place = access.inputs.back();
    dataflow.values.push_back({static_cast<int>(1 + random() % 100)});
    dataflow.steps.push_back(access);
    if (random() % 10 == 0) dataflow.outputs.push_back(count);
  }
  return dataflow;
}

TEST(BufferPlanner, NoValueIsOverwrittenBeforeItsLastReadOrOverrunsItsBuffer) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const Dataflow dataflow = random_dataflow(random);
    const BufferPlan plan = plan_buffers(dataflow, width_of);
    std::vector<ValueId> held(plan.buffers.size(), -1);
    held[plan.buffer_of[0]] = 0;
    for (const Access& access : dataflow.steps) {
      const int buffer = plan.buffer_of[*access.output];
      for (const ValueId input : access.inputs) {
        ASSERT_EQ(held[plan.buffer_of[input]], input) << "trial " << trial;
        if (input != access.in_place) {
          ASSERT_NE(plan.buffer_of[input], buffer) << "trial " << trial;
        }
      }
      ASSERT_GE(plan.buffers[buffer].row_bytes, dataflow.values[*access.output].width);
      held[buffer] = *access.output;
    }
    for (const ValueId output : dataflow.outputs) {
      ASSERT_EQ(held[plan.buffer_of[output]], output);
      ASSERT_TRUE(plan.buffers[plan.buffer_of[output]].is_output);
    }
  }
}

TEST(BufferPlanner, AModelOfAnyDepthTakesThreeBuffersAndOneForItsLogits) {
  test::Recipe recipe;
  recipe.sizes.layers = 6;
  const ModelSpec spec = test::random_model(recipe);
  const BufferPlan plan = plan_buffers(make_plan(spec).dataflow(), width_of);
  EXPECT_EQ(plan.buffers.size(), 4);
}

}  // namespace
}  // namespace warpfuse
