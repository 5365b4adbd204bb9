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
  std::span<const int32_t> tokens;
  std::span<float> cache_residual;  // that SublayerSpec::cache_of was given, if there is one
  // Unless they are empty, these receive what the two matrices multiply.
  std::span<float> first_inputs, last_inputs;
};

class Sublayer {
 public:
  // `model` must outlive this.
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

  Sublayer(const SourceModel& model, const SublayerSpec& spec, const Plan& plan,
           const SublayerOptions& options);

  void load_inputs(const SublayerRows& rows, size_t first_row);
  cpu::Rows value(ValueId id) const { return resident_.activations.values[id]; }

  const SourceModel& model_;
  const SublayerSpec& spec_;
  ThreadPool pool_;
  HostMemory memory_;
  Resident resident_;
  std::vector<int32_t> pages_;  // of the cache, and then of any state
  std::vector<cpu::Row> sequence_;
  size_t first_width_, last_width_;  // of the two matrices' inputs
};

}  // namespace warpfuse::calibration
