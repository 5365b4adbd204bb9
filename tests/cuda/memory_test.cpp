// Device and pinned memory, counted where the linker sends the CUDA runtime's calls.
#include <cuda_runtime_api.h>

#include <gmock/gmock.h>

#include <atomic>
#include <vector>

#include "fixture.h"

namespace {

std::atomic<int> allocations = 0;
std::atomic<int> releases = 0;
thread_local std::vector<size_t> sizes;

cudaError_t counted(std::atomic<int>& counter, cudaError_t status) {
  if (status == cudaSuccess) ++counter;
  return status;
}

}  // namespace

extern "C" {
cudaError_t __real_cudaMalloc(void**, size_t);
cudaError_t __real_cudaHostAlloc(void**, size_t, unsigned);
cudaError_t __real_cudaFree(void*);
cudaError_t __real_cudaFreeHost(void*);

cudaError_t __wrap_cudaMalloc(void** memory, size_t bytes) {
  sizes.push_back(bytes);
  return counted(allocations, __real_cudaMalloc(memory, bytes));
}
cudaError_t __wrap_cudaHostAlloc(void** memory, size_t bytes, unsigned flags) {
  return counted(allocations, __real_cudaHostAlloc(memory, bytes, flags));
}
cudaError_t __wrap_cudaFree(void* memory) { return counted(releases, __real_cudaFree(memory)); }
cudaError_t __wrap_cudaFreeHost(void* memory) {
  return counted(releases, __real_cudaFreeHost(memory));
}
}

namespace warpfuse::test {
namespace {

class CudaMemory : public CudaTest {
 protected:
  CudaMemory() { allocations = releases = 0; }

  static BackendConfig committed(BackendConfig config, int pages = 24) {
    config.pages = config.committed_pages = pages;
    return config;
  }

  ModelSpec spec_ = random_model(qwen3_like(sizes_with(64)));
};

TEST_F(CudaMemory, StepsAllocateNothing) {
  for (const DType dtype : {DType::kF32, DType::kF16, sixteen_bit_types().back()}) {
    Driver driver(*open_cuda_device(0), spec_, committed(config(dtype)));
    const int after_load = allocations;
    ASSERT_GT(after_load, 0);
    exercise(driver);
    EXPECT_EQ(allocations, after_load) << name_of(dtype);
    EXPECT_EQ(driver.allocations(), 0U) << name_of(dtype);
  }
}

TEST_F(CudaMemory, LoadTakesWhatItAnnouncedAndReturnsIt) {
  const auto device = open_cuda_device(0);
  const BackendConfig large = committed(config(), 1024);
  sizes.clear();
  device->load(make_plan(spec_), large);
  const MemoryUse use = device->memory_for(make_plan(spec_), large);
  // The block, the pool and the sampler's tables. The uploader's buffers follow.
  ASSERT_GE(sizes.size(), 3U);
  EXPECT_EQ(sizes[1], use.kv_cache_bytes);
  EXPECT_EQ(sizes[0] + sizes[2], use.weight_bytes + use.scratch_bytes);
  EXPECT_EQ(releases, allocations);
}

TEST_F(CudaMemory, PoolGrowsAsFarAsTheGpuAllows) {
  const auto device = open_cuda_device(0);
  const Plan plan = make_plan(spec_);
  BackendConfig huge = config();
  huge.pages = 1 << 23;
  ASSERT_GT(device->memory_for(plan, huge).kv_cache_bytes, device->free_bytes());
  const auto backend = device->load(plan, huge);
  EXPECT_EQ(backend->grow(0), 0);
  const int first = backend->grow(1);
  EXPECT_GE(first, 1);
  EXPECT_LT(first, 1000);
  EXPECT_EQ(backend->grow(huge.pages), first);
  EXPECT_GT(backend->grow(first + 1), first);
}

TEST_F(CudaMemory, GrownPoolGivesTheBitsOfACommittedOne) {
  Driver growing(*open_cuda_device(0), spec_, config());
  Driver whole(*open_cuda_device(0), spec_, committed(config()));
  EXPECT_TRUE(exercise(growing) == exercise(whole));
}

TEST_F(CudaMemory, FailedLoadReturnsEverything) {
  const auto device = open_cuda_device(0);
  BackendConfig abandoned = config();
  abandoned.poll = [polls = 0]() mutable {
    if (++polls == 5) throw std::runtime_error("interrupted");
  };
  EXPECT_THROW(device->load(make_plan(spec_), abandoned), std::runtime_error);
  const BackendConfig too_large = committed(config(), 1 << 24);
  EXPECT_THROW(device->load(make_plan(spec_), too_large), DeviceError);
  EXPECT_GT(allocations, 0);
  EXPECT_EQ(releases, allocations);

  Driver driver(*device, spec_, config());
  EXPECT_FALSE(exercise(driver).empty());
}

}  // namespace
}  // namespace warpfuse::test
