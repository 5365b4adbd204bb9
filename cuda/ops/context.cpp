#include "cuda/ops/context.h"

#include <map>
#include <mutex>

#include "core/error.h"
#include "cuda/common/limits.h"
#include "cuda/gemm/gemm.h"
#include "cuda/runtime/cuda_device.h"
#include "cuda/runtime/probe.h"

namespace warpfuse::cuda {
namespace {

// The process's own pool has settings that are not ours to change.
cudaMemPool_t make_pool(int index) {
  cudaMemPoolProps properties{.allocType = cudaMemAllocationTypePinned};
  properties.location = {cudaMemLocationTypeDevice, index};
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties), "preparing scratch memory");
  uint64_t kept_bytes = 256 << 20;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
        "preparing scratch memory");
  return pool;
}

OpsContext discover(int index) {
  const BesideCapture beside;
  open_cuda_device(index);
  const DeviceScope scope(index);
  return {
      {count_multiprocessors(), nullptr, has_sm90_kernels(make_stream().get()), has_sm75_kernels()},
      index,
      most_shared_bytes(),
      make_pool(index)};
}

}  // namespace

OpsContext OpsContext::of(int index, cudaStream_t stream) {
  static std::mutex mutex;
  static std::map<int, OpsContext> known;
  const std::scoped_lock lock(mutex);
  if (!known.contains(index)) known.emplace(index, discover(index));
  OpsContext context = known.at(index);
  context.stream = stream;
  return context;
}

Temporary OpsContext::allocate(size_t bytes) const {
  void* memory = nullptr;
  if (bytes > 0) {
    check(cudaMallocFromPoolAsync(&memory, bytes, pool, stream),
          concat("reserving ", bytes, " bytes of scratch memory"));
  }
  return {static_cast<std::byte*>(memory), FreeInStream{stream}};
}

void OpsContext::expect_products_in(DType dtype) const {
  if (sm75 && dtype == DType::kBF16)
    fail<DeviceError>("a GPU of sm_75 cannot multiply in bfloat16. Use float16 or float32");
}

bool OpsContext::capturing() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "looking at the stream");
  return status != cudaStreamCaptureStatusNone;
}

void OpsContext::refuse_capture() const {
  if (!capturing()) return;
  fail<DeviceError>(
      "this call waits for the host, so a CUDA graph cannot capture it. Make it before the "
      "capture");
}

void OpsContext::copy(void* to, const void* from, size_t bytes) const {
  refuse_capture();
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying an array");
  check(cudaStreamSynchronize(stream), "copying an array");
}

}  // namespace warpfuse::cuda
