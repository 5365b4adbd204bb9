#include "model/dataflow.h"

#include <algorithm>
#include <utility>

namespace warpfuse {
namespace {

// In steps. A value that no step writes is there from the start.
struct Life {
  int written = -1;
  int last_used = -1;
};

std::vector<Life> lives_of(const Dataflow& dataflow) {
  std::vector<Life> lives(dataflow.values.size());
  const auto steps = static_cast<int>(dataflow.steps.size());
  for (int step = 0; step < steps; ++step) {
    const Access& access = dataflow.steps[step];
    for (const ValueId input : access.inputs) lives[input].last_used = step;
    if (access.output) lives[*access.output] = {step, step};
  }
  for (const ValueId output : dataflow.outputs) lives[output].last_used = steps;
  return lives;
}

}  // namespace

std::vector<ValueId> Dataflow::live_before(size_t step) const {
  const std::vector<Life> lives = lives_of(*this);
  std::vector<ValueId> live;
  for (ValueId value = 0; value < std::ssize(lives); ++value) {
    if (std::cmp_less(lives[value].written, step) &&
        std::cmp_greater_equal(lives[value].last_used, step)) {
      live.push_back(value);
    }
  }
  return live;
}

BufferPlan plan_buffers(const Dataflow& dataflow, const std::function<size_t(Value)>& row_bytes) {
  const std::vector<Life> lives = lives_of(dataflow);
  BufferPlan plan{.buffer_of = std::vector(lives.size(), -1)};
  std::vector<int> busy_until;  // by buffer: the last step that uses its present value

  const auto new_buffer = [&](bool is_output = false) {
    plan.buffers.push_back({0, is_output});
    busy_until.push_back(0);
    return static_cast<int>(busy_until.size()) - 1;
  };
  const auto choose_buffer = [&](const Access& access, ValueId value, int step) {
    if (std::ranges::count(dataflow.outputs, value) > 0) return new_buffer(/*is_output=*/true);
    if (access.in_place && lives[*access.in_place].last_used == step) {
      return plan.buffer_of[*access.in_place];
    }
    const auto free = std::ranges::find_if(busy_until, [&](int last) { return last < step; });
    return free == busy_until.end() ? new_buffer() : static_cast<int>(free - busy_until.begin());
  };
  const auto assign = [&](ValueId value, int buffer) {
    plan.buffer_of[value] = buffer;
    size_t& bytes = plan.buffers[buffer].row_bytes;
    bytes = std::max(bytes, row_bytes(dataflow.values[value]));
    busy_until[buffer] = lives[value].last_used;
  };

  for (const ValueId input : dataflow.live_before(0)) assign(input, new_buffer());
  for (int step = 0; step < std::ssize(dataflow.steps); ++step) {
    const Access& access = dataflow.steps[step];
    if (access.output) assign(*access.output, choose_buffer(access, *access.output, step));
  }
  return plan;
}

}  // namespace warpfuse
