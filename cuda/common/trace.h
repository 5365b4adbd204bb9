// Named ranges around launches, which NVIDIA's profilers show. Without one they cost a call.
#pragma once

namespace warpfuse::cuda {

class TraceRange {
 public:
  explicit TraceRange(const char* name);

  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange();
};

}  // namespace warpfuse::cuda
