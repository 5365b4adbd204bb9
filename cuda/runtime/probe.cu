#include "cuda/runtime/probe.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/math.h"
#include "cuda/common/handles.h"

namespace warpfuse::cuda {
namespace {

constexpr int kProbeThreads = 512;

// Zeros would draw less power than weights do, and could flatter the figure.
__global__ void fill_with_noise(ulonglong2* words, size_t count) {
  for (size_t i = blockIdx.x * kProbeThreads + threadIdx.x; i < count;
       i += gridDim.x * kProbeThreads) {
    words[i] = {mix_bits(2 * i), mix_bits(2 * i + 1)};
  }
}

__global__ void read_all(ulonglong2* words, size_t count) {
  uint64_t digest = 0;
#pragma unroll 8
  for (size_t i = blockIdx.x * kProbeThreads + threadIdx.x; i < count;
       i += gridDim.x * kProbeThreads) {
    const ulonglong2 word = __ldcs(words + i);
    digest ^= word.x ^ word.y;
  }
  if (digest == 1) words[0].x = digest;  // keeps the loads alive
}

}  // namespace

cudaError_t load_probe(int& target) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, read_all);
  target = attributes.ptxVersion;
  return status;
}

bool has_sm75_kernels() {
  int target = 0;
  check(load_probe(target), "loading the kernels");
  return target < 80;
}

double measure_read_bandwidth(size_t bytes, int multiprocessors) {
  const DeviceMemory memory = allocate_device(bytes);
  const Stream stream = make_stream();
  auto* words = static_cast<ulonglong2*>(memory.get());
  const size_t count = bytes / sizeof *words;
  const int ctas = 4 * multiprocessors;

  fill_with_noise<<<ctas, kProbeThreads, 0, stream.get()>>>(words, count);
  std::array<float, 9> milliseconds{};
  for (float& time : milliseconds) {
    time = time_launches(stream.get(),
                         [&] { read_all<<<ctas, kProbeThreads, 0, stream.get()>>>(words, count); });
  }
  std::sort(milliseconds.begin(), milliseconds.end());
  return static_cast<double>(bytes) / (milliseconds[milliseconds.size() / 2] * 1e-3);
}

}  // namespace warpfuse::cuda
