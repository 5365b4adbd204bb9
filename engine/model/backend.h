// What the runtime needs from a device.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "model/batch.h"
#include "model/plan.h"

namespace warpfuse {

inline constexpr int kMaxStepsInFlight = 2;

struct BackendConfig {
  DType dtype = DType::kF32;  // of the cache, of operands and of unquantised matrices
  int max_context = 0;        // positions of one sequence
  int slots = 0;              // sequences open at once
  int pages = 0;              // the KV pool's limit; model/cache_groups.h says what a page holds
  int committed_pages = 0;    // that have memory after the load: all of them, or none
  int max_rows = 0;           // of one batch
  // Keys and values are divided by the plan's CacheScales, and rounded to `dtype` and then to the
  // nearest finite E4M3. A NaN stays one. Every row attends to those, its own too.
  bool fp8_cache = false;
  // Called often while loading, on the loading thread. It may throw to abandon the load.
  std::function<void()> poll;
  int state_pages = 0;  // that hold one recurrent state; a page is made large enough for its share
};

struct MemoryUse {
  size_t weight_bytes = 0;
  size_t kv_cache_bytes = 0;  // at the pool's limit
  size_t scratch_bytes = 0;

  size_t total() const { return weight_bytes + kv_cache_bytes + scratch_bytes; }
};

// A plan loaded on a device. Calls come from one thread at a time, take effect in their order, keep
// no pointer to their arguments but Output::logits, and but for grow() allocate nothing. After a
// DeviceError from any of them, the back end is fit only to be destroyed.
class Backend {
 public:
  virtual ~Backend() = default;

  // Tries to give memory to the first `pages` pages, and returns how many have it now. That may be
  // more, up to the limit, or fewer if the device has no memory left, which is no error. Steps may
  // be in flight. Memory is never given back. As many slots have memory as pages do, and only those
  // may be opened.
  virtual int grow(int pages) = 0;

  // Starts a sequence in a slot, forgetting the one before it. The penalties count `generated` as
  // if the slot had drawn those tokens, so that a preempted sequence resumes exactly.
  virtual void open(int slot, const SamplerSettings& settings, std::span<const TokenBias> biases,
                    std::span<const int32_t> prompt, std::span<const int32_t> generated) = 0;

  // From now on bans each token whose bit in `allowed` is clear. `biases` are those given to
  // open().
  virtual void mask(int slot, std::span<const uint32_t> allowed,
                    std::span<const TokenBias> biases) = 0;

  // Starts a step. At most kMaxStepsInFlight may be submitted and not yet collected.
  virtual void submit(const Batch& batch) = 0;

  // Runs one of the drafter's plans, ahead of a step or behind it. A batch with outputs has at most
  // kDecodeRows rows, and one without only fills the drafter's caches.
  virtual void run_drafter(int plan, const Batch& batch) = 0;

  // Waits for the oldest such step and gives a result per Output, valid until the next submit().
  virtual std::span<const RowResult> collect() = 0;
};

class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;         // "cpu" or "cuda:0"
  virtual std::string description() const = 0;  // the hardware and the kernels in use
  virtual size_t free_bytes() const = 0;

  bool is_gpu() const { return name().starts_with("cuda"); }

  // Whether submit() returns before the step has run, so that submitting ahead pays.
  virtual bool asynchronous() const = 0;

  // Whether load() takes a plan in which prompt rows quantise their inputs.
  virtual bool quantizes_inputs() const { return true; }

  // Whether it computes in BF16.
  virtual bool has_bf16() const { return true; }

  // What the plan or its settings need that this device lacks, for which load() refuses them.
  virtual std::optional<std::string> lacks(const Plan& /*plan*/,
                                           const BackendConfig& /*config*/) const {
    return std::nullopt;
  }

  // Whether load() takes such matrices. The recipe dequantises any others.
  virtual bool holds(WeightFormat /*format*/) const { return true; }

  // For each weight, if it holds the format's scales in a form of its own.
  virtual std::optional<double> own_bits(WeightFormat /*format*/) const { return std::nullopt; }

  // The multiply-adds that prompts may add to a step in which other requests decode. These take an
  // H100 about 37 ms in 16 bits.
  virtual double prompt_work_per_step() const { return 11e12; }

  // What one more generated row adds to a step of one, until that has been measured.
  virtual double cost_of_row() const { return 0.04; }

  // Times a read of memory much larger than the caches, in bytes per second.
  virtual double measure_bandwidth() const = 0;

  // The fewest pages that hold a recurrent state without being larger than the KV cache needs, or
  // one for each block if even that does not fit. 0 without a Recurrence.
  virtual int state_pages(const Plan& /*plan*/, const BackendConfig& /*config*/) const { return 0; }

  // What load() would reserve, with the pool grown to its limit.
  virtual MemoryUse memory_for(const Plan& plan, const BackendConfig& config) const = 0;

  // Copies the weights: the result needs neither the plan, its tensors nor this object.
  virtual std::unique_ptr<Backend> load(const Plan& plan, const BackendConfig& config) const = 0;
};

}  // namespace warpfuse
