// The single operations on a GPU. They compute what those of ops/ops.h do, on arrays in the GPU's
// memory, but the number of rows picks a product's kernel and so its rounding. A build without CUDA
// links a stand-in that says why it has none.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "ops/weights.h"

namespace warpfuse::ops {

// A matrix in a GPU's layout and memory.
class GpuWeights {
 public:
  virtual ~GpuWeights() = default;
  virtual size_t bytes() const = 0;
};

// In seconds.
struct StageTimes {
  double fused, norm, linear, activation;
};

// One stream of one GPU.
class Gpu {
 public:
  virtual ~Gpu() = default;

  // These only queue work, so a CUDA graph can capture them.
  virtual void softmax(const TensorView& x, Target y) const = 0;
  virtual void normalize(const Norm& norm, const TensorView& x, Target y) const = 0;
  virtual void activate(Activation activation, const TensorView& x, Target y) const = 0;
  virtual void linear(const LinearCall& call, const GpuWeights& weights) const = 0;
  virtual void linear(const LinearCall& call, const TensorView& weights) const = 0;
  virtual void attention(const AttentionCall& call) const = 0;
  // `deltas` is scratch like the call's log-sums.
  virtual void attention_backward(const AttentionCall& call, const Gradients& gradients,
                                  const Heads& deltas) const = 0;

  // These involve the host, and throw DeviceError while the stream is being captured.
  virtual void copy(void* to, const void* from, size_t bytes) const = 0;
  virtual std::unique_ptr<GpuWeights> upload(const Cpu& cpu, const Weights& weights) const = 0;
  virtual Weights download(const Cpu& cpu, const GpuWeights& weights) const = 0;
  virtual void read_rows(const GpuWeights& weights, std::span<const int64_t> rows,
                         float* to) const = 0;

  // Times gelu(rms_norm(x) Wᵀ) for the host's `x`, while the copies of W take turns.
  virtual StageTimes time_stages(const TensorView& x,
                                 std::span<const GpuWeights* const> copies) const = 0;
};

// `stream` is a cudaStream_t. With `waits`, each call returns only when its work is done.
std::unique_ptr<Gpu> open_gpu(int index, uintptr_t stream, bool waits);

}  // namespace warpfuse::ops
