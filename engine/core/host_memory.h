// A block of host memory for an arena.
#pragma once

#include <cstddef>

namespace warpfuse {

// Page-aligned and zero. A page costs nothing until it is first written.
class HostMemory {
 public:
  explicit HostMemory(size_t bytes);  // throws DeviceError
  ~HostMemory();
  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace warpfuse
