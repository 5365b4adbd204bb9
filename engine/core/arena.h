// The bump allocator behind all memory that a step touches, on the host or a device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "core/error.h"
#include "core/math.h"

namespace warpfuse {

// Hands out consecutive pieces of a block that it neither owns nor touches. A default-constructed
// arena only counts, so the code that lays memory out can run once beforehand to size the block.
class Arena {
 public:
  static constexpr size_t kAlignment = 64;

  Arena() = default;
  Arena(void* block, size_t capacity)
      : block_(static_cast<std::byte*>(block)), capacity_(capacity) {}

  // Null from an arena that only counts. The block must itself have `alignment`.
  template <class T>
  T* allocate(size_t count, size_t alignment = kAlignment) {
    const size_t start = round_up(used_, alignment);
    if (start > capacity_ || count > (capacity_ - start) / sizeof(T)) {
      fail<DeviceError>("an arena of ", capacity_, " bytes, ", used_,
                        " of them in use, has no room", " for ", count, " elements of ", sizeof(T),
                        " bytes");
    }
    used_ = start + count * sizeof(T);
    return block_ == nullptr ? nullptr : reinterpret_cast<T*>(block_ + start);
  }

  size_t used() const { return used_; }

 private:
  std::byte* block_ = nullptr;
  size_t capacity_ = std::numeric_limits<size_t>::max() / 2;
  size_t used_ = 0;
};

}  // namespace warpfuse
