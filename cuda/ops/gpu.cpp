#include "cuda/ops/gpu.h"

#include "cuda/common/trace.h"
#include "cuda/ops/kernels.h"

namespace warpfuse::cuda {
namespace {

using namespace ops;

const char* name_of(const LinearCall& call) {
  return call.norm.kind == NormKind::kNone ? "linear" : "fused_inference";
}

class CudaGpu final : public Gpu {
 public:
  CudaGpu(const OpsContext& context, bool waits) : context_(context), waits_(waits) {}

  void softmax(const TensorView& x, Target y) const override {
    queue("softmax", [&] { launch_softmax(context_, x, y); });
  }

  void normalize(const Norm& norm, const TensorView& x, Target y) const override {
    queue("norm", [&] { launch_normalize(context_, norm, x, y); });
  }

  void activate(Activation activation, const TensorView& x, Target y) const override {
    queue("gelu", [&] { launch_activate(context_, activation, x, y); });
  }

  void linear(const LinearCall& call, const GpuWeights& weights) const override {
    queue(name_of(call), [&] { run_linear(context_, call, ResidentMatrix::of(weights).matrix()); });
  }

  void linear(const LinearCall& call, const TensorView& weights) const override {
    queue(name_of(call), [&] { run_linear(context_, call, weights); });
  }

  void attention(const AttentionCall& call) const override {
    queue("attention", [&] { run_attention(context_, call); });
  }

  void attention_backward(const AttentionCall& call, const Gradients& gradients,
                          const Heads& deltas) const override {
    queue("attention_backward", [&] { run_attention_backward(context_, call, gradients, deltas); });
  }

  void copy(void* to, const void* from, size_t bytes) const override {
    with_host([&] { context_.copy(to, from, bytes); });
  }

  std::unique_ptr<GpuWeights> upload(const Cpu& cpu, const Weights& weights) const override {
    return with_host([&] { return std::make_unique<ResidentMatrix>(context_, cpu, weights); });
  }

  Weights download(const Cpu& cpu, const GpuWeights& weights) const override {
    return with_host([&] { return ResidentMatrix::of(weights).download(context_, cpu); });
  }

  void read_rows(const GpuWeights& weights, std::span<const int64_t> rows,
                 float* to) const override {
    queue("dequantize", [&] {
      context_.refuse_capture();
      const Temporary indices = context_.allocate(rows.size_bytes());
      context_.copy(indices.get(), rows.data(), rows.size_bytes());
      launch_read_rows(context_, ResidentMatrix::of(weights).matrix(),
                       reinterpret_cast<int64_t*>(indices.get()), static_cast<int>(rows.size()),
                       to);
    });
  }

  StageTimes time_stages(const TensorView& x,
                         std::span<const GpuWeights* const> copies) const override {
    return with_host([&] { return cuda::time_stages(context_, x, copies); });
  }

 private:
  template <class Work>
  void queue(const char* name, const Work& work) const {
    const DeviceScope scope(context_.index);
    const TraceRange range(name);
    work();
    check(cudaGetLastError(), "launching a kernel");
    if (waits_) check(cudaStreamSynchronize(context_.stream), "running a kernel");
  }

  template <class Work>
  std::invoke_result_t<Work> with_host(const Work& work) const {
    const DeviceScope scope(context_.index);
    context_.refuse_capture();
    return work();
  }

  OpsContext context_;
  bool waits_;
};

}  // namespace
}  // namespace warpfuse::cuda

std::unique_ptr<warpfuse::ops::Gpu> warpfuse::ops::open_gpu(int index, uintptr_t stream,
                                                            bool waits) {
  return std::make_unique<cuda::CudaGpu>(
      cuda::OpsContext::of(index, reinterpret_cast<cudaStream_t>(stream)), waits);
}
