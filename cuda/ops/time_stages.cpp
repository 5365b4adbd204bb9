// Timing the fused launch and its three parts, each from a CUDA graph of many calls.
#include <algorithm>
#include <array>
#include <functional>

#include "cuda/ops/kernels.h"

namespace warpfuse::cuda {
namespace {

using Graph = Handle<cudaGraph_t, cudaGraphDestroy>;
using Replay = Handle<cudaGraphExec_t, cudaGraphExecDestroy>;

constexpr int kCalls = 64;

Replay capture(cudaStream_t stream, const std::function<void(int)>& call) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "capturing a graph");
  for (int index = 0; index < kCalls; ++index) call(index);
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(stream, &graph), "capturing a graph");
  const Graph owner(graph);
  cudaGraphExec_t replay = nullptr;
  check(cudaGraphInstantiate(&replay, graph), "capturing a graph");
  return Replay(replay);
}

// The median for one call. It is made once ahead, so that it cannot fail within the capture.
double seconds(cudaStream_t stream, const std::function<void(int)>& call) {
  call(0);
  const Replay replay = capture(stream, call);
  std::array<float, 7> milliseconds{};
  for (float& time : milliseconds) {
    time = time_launches(stream, [&] { check(cudaGraphLaunch(replay.get(), stream), "timing"); });
  }
  std::ranges::sort(milliseconds);
  return milliseconds[milliseconds.size() / 2] / (1e3 * kCalls);
}

}  // namespace

ops::StageTimes time_stages(OpsContext context, const TensorView& x,
                            std::span<const ops::GpuWeights* const> copies) {
  const Stream stream = make_stream();
  context.stream = stream.get();
  const auto matrix = [&](int call) {
    return ResidentMatrix::of(*copies[call % copies.size()]).matrix();
  };
  std::vector<Temporary> memory;
  const auto rows_of = [&](int64_t columns) {
    memory.push_back(context.allocate(x.rows * columns * size_of(x.dtype)));
    return TensorView{x.dtype, memory.back().get(), x.rows, columns, columns};
  };
  const TensorView input = rows_of(x.columns);
  context.copy(memory.back().get(), x.data, x.rows * x.columns * size_of(x.dtype));
  const TensorView normed = rows_of(x.columns);
  const TensorView product = rows_of(matrix(0).outputs);
  const auto to = ops::Target::over;
  const ops::Target result = to(rows_of(product.columns));
  const Norm norm{NormKind::kRms, 1e-6F, input.slice_rows(0, 1)};
  constexpr Activation kGelu = Activation::kGeluTanh;

  const auto time = [&](const auto& call) { return seconds(context.stream, call); };
  return {
      .fused =
          time([&](int i) { run_linear(context, {input, result, norm, {}, kGelu}, matrix(i)); }),
      .norm = time([&](int) { launch_normalize(context, norm, input, to(normed)); }),
      .linear = time([&](int i) { run_linear(context, {normed, to(product)}, matrix(i)); }),
      .activation = time([&](int) { launch_activate(context, kGelu, product, result); }),
  };
}

}  // namespace warpfuse::cuda
