#include "cuda/runtime/growing_memory.h"

#include <algorithm>

#include "core/error.h"
#include "core/math.h"
#include "cuda/common/limits.h"

namespace warpfuse::cuda {
namespace {

// A step waits for the pool to grow, so that should be both rare and brief.
constexpr size_t kLeastGrowth = size_t{16} << 20;
constexpr size_t kMostGrowth = size_t{1} << 30;

void check_driver(CUresult status) {
  if (status == CUDA_SUCCESS) return;
  fail<DeviceError>("the driver could not give the KV cache memory on demand (error ",
                    static_cast<int>(status), "). Set kv_cache_tokens");
}

CUdeviceptr address_of(const std::byte* data) { return reinterpret_cast<CUdeviceptr>(data); }

}  // namespace

GrowingMemory::GrowingMemory(size_t unit_bytes, int limit, bool committed, cudaStream_t stream)
    : unit_bytes_(unit_bytes), limit_(limit), stream_(stream) {
  if (committed) {
    mapped_ = unit_bytes * limit_;
    whole_ = allocate_device(mapped_);
    data_ = static_cast<std::byte*>(whole_.get());
    check(cudaMemsetAsync(data_, 0, mapped_, stream), "clearing GPU memory");
    return;
  }
  memory_kind_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  memory_kind_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  check(cudaGetDevice(&memory_kind_.location.id), "reserving GPU memory");
  check_driver(WARPFUSE_DRIVER(cuMemGetAllocationGranularity)(&granularity_, &memory_kind_,
                                                              CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  reserved_ = round_up(unit_bytes * limit_, granularity_);
  CUdeviceptr address = 0;
  check_driver(WARPFUSE_DRIVER(cuMemAddressReserve)(&address, reserved_, 0, 0, 0));
  data_ = reinterpret_cast<std::byte*>(address);
}

GrowingMemory::~GrowingMemory() {
  if (whole_) return;
  cudaStreamSynchronize(stream_);
  if (mapped_ > 0) WARPFUSE_DRIVER(cuMemUnmap)(address_of(data_), mapped_);
  WARPFUSE_DRIVER(cuMemAddressFree)(address_of(data_), reserved_);
}

int GrowingMemory::grow(int units) {
  if (const size_t needed = unit_bytes_ * std::min(units, limit_); needed > mapped_) {
    const size_t ahead = mapped_ + std::clamp(mapped_ / 2, kLeastGrowth, kMostGrowth);
    if (!map_up_to(std::max(needed, ahead))) map_up_to(needed);
  }
  return static_cast<int>(std::min<size_t>(mapped_ / unit_bytes_, limit_));
}

// Returns false if the GPU has too little memory left.
bool GrowingMemory::map_up_to(size_t bytes) {
  const size_t size = std::min(round_up(bytes, granularity_), reserved_) - mapped_;
  if (size > free_device_bytes()) return false;
  CUmemGenericAllocationHandle memory = 0;
  const CUresult created = WARPFUSE_DRIVER(cuMemCreate)(&memory, size, &memory_kind_, 0);
  if (created == CUDA_ERROR_OUT_OF_MEMORY) return false;
  check_driver(created);

  // The mapping keeps the memory, until it is undone
  std::byte* const start = data_ + mapped_;
  const CUresult status = WARPFUSE_DRIVER(cuMemMap)(address_of(start), size, 0, memory, 0);
  WARPFUSE_DRIVER(cuMemRelease)(memory);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) return false;
  check_driver(status);
  const CUmemAccessDesc access{memory_kind_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  const CUresult opened = WARPFUSE_DRIVER(cuMemSetAccess)(address_of(start), size, &access, 1);
  if (opened != CUDA_SUCCESS) WARPFUSE_DRIVER(cuMemUnmap)(address_of(start), size);
  if (opened == CUDA_ERROR_OUT_OF_MEMORY) return false;  // for the GPU's page tables
  check_driver(opened);

  mapped_ += size;
  check(cudaMemsetAsync(start, 0, size, stream_), "clearing GPU memory");
  return true;
}

}  // namespace warpfuse::cuda
