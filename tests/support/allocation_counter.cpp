#include "support/allocation_counter.h"

#include <atomic>
#include <cstdlib>
#include <new>

namespace {
std::atomic<uint64_t> allocations = 0;
}  // namespace

uint64_t warpfuse::test::host_allocations() { return allocations; }

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)

// A sanitizer must keep its own operator new, and calls this after every allocation.
extern "C" void __sanitizer_malloc_hook(const volatile void* /*block*/, size_t /*bytes*/) {
  ++allocations;
}

#else

// The standard defines the array and nothrow forms in terms of these two.

void* operator new(size_t bytes, std::align_val_t alignment) {
  ++allocations;
  const auto asked = static_cast<size_t>(alignment);
  void* block = nullptr;
  if (posix_memalign(&block, asked < sizeof block ? sizeof block : asked, bytes) != 0) {
    throw std::bad_alloc();
  }
  return block;
}

void* operator new(size_t bytes) {
  return operator new(bytes, std::align_val_t{__STDCPP_DEFAULT_NEW_ALIGNMENT__});
}

void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t /*bytes*/) noexcept { std::free(block); }
void operator delete(void* block, std::align_val_t /*alignment*/) noexcept { std::free(block); }
void operator delete(void* block, size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  std::free(block);
}

#endif
