// Ownership of what a C library hands out.
#pragma once

#include <memory>
#include <type_traits>

namespace warpfuse {

template <auto kRelease>
struct Releaser {
  void operator()(auto* pointer) const { kRelease(pointer); }
};

template <class Pointer, auto kRelease>
using Handle = std::unique_ptr<std::remove_pointer_t<Pointer>, Releaser<kRelease>>;

}  // namespace warpfuse
