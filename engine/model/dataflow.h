// The values that pass between a model's steps, and the planner that gives them buffers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace warpfuse {

enum class ValueType : uint8_t {
  kFloat32,
  kOperand,  // a product's input, which a back end may round to BackendConfig::dtype
};

// An activation, with `width` elements for each row of a batch. One step writes it.
struct Value {
  int width = 0;
  ValueType type = ValueType::kFloat32;
};

using ValueId = int;  // index into Dataflow::values

// What one step reads and writes.
struct Access {
  std::vector<ValueId> inputs;
  std::optional<ValueId> output;
  std::optional<ValueId> in_place;  // an input that the output may replace, element by element
};

struct Dataflow {
  std::vector<Value> values;
  std::vector<Access> steps;
  std::vector<ValueId> outputs;  // that the caller reads after the last step

  // Those that exist before a step, and that it, a later one or the caller reads.
  std::vector<ValueId> live_before(size_t step) const;
};

// Values whose lives do not overlap share a buffer. Each output has one to itself.
struct BufferPlan {
  struct Buffer {
    size_t row_bytes = 0;  // of the widest value in it
    bool is_output = false;
  };

  std::vector<Buffer> buffers;
  std::vector<int> buffer_of;  // by value; -1 if no step uses it
};

BufferPlan plan_buffers(const Dataflow& dataflow, const std::function<size_t(Value)>& row_bytes);

}  // namespace warpfuse
