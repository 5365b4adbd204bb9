// One sublayer on the CPU back end, in FP32, with matrices that the caller chooses.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "calibration/source_model.h"
#include "core/host_memory.h"
#include "cpu/executor.h"

namespace warpfuse::calibration {

struct SublayerOptions {
  // Dense [outputs, inputs], in place of the stored matrices. They are copied.
  std::span<const float> first_weights, last_weights;
  int length = 0;   // of every sequence
  int threads = 0;  // 0 is the cores that this process may use
};

// Dense rows of whole sequences, one after another.
struct SublayerRows {
  std::span<float> residual;  // gains the sublayer's output
  // Unless they are empty, these receive what the two matrices multiply.
  std::span<float> first_inputs, last_inputs;
};

class Sublayer {
 public:
  Sublayer(const SourceModel& model, int index, const SublayerOptions& options);

  // `poll` is called often, and may throw to abandon the run.
  void run(const SublayerRows& rows, const std::function<void()>& poll);

 private:
  struct Resident {
    // Without `pool`, only lays the memory out.
    Resident(const Plan& source, int length, Arena arena, ThreadPool* pool);

    BackendConfig config;
    cpu::ResidentPlan plan;
    cpu::PagePool pages;
    cpu::Activations activations;
    size_t bytes;
  };

  Sublayer(const Plan& plan, const SublayerOptions& options);

  ThreadPool pool_;
  HostMemory memory_;
  Resident resident_;
  std::vector<int32_t> pages_;
  std::vector<cpu::Row> sequence_;
  ValueId input_, output_;           // the residual, before and after
  size_t first_width_, last_width_;  // of the two matrices' inputs
};

}  // namespace warpfuse::calibration
