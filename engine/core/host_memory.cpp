#include "core/host_memory.h"

#include <sys/mman.h>

#include <cerrno>
#include <system_error>

#include "core/error.h"
#include "core/host_limits.h"

namespace warpfuse {

HostMemory::HostMemory(size_t bytes) : size_(bytes) {
  if (bytes == 0) return;
  void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block == MAP_FAILED) {
    const std::string cause = std::generic_category().message(errno);
    fail<DeviceError>("cannot reserve ", bytes, " bytes of host memory, with ",
                      available_host_bytes(), " free (", cause,
                      "). Lower `kv_cache_tokens` or `max_context`, or use a smaller model");
  }
  madvise(block, bytes, MADV_HUGEPAGE);  // a hint: fewer faults at load, fewer TLB misses after
  data_ = static_cast<std::byte*>(block);
}

HostMemory::~HostMemory() {
  if (data_ != nullptr) munmap(data_, size_);
}

}  // namespace warpfuse
