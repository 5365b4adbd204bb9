// Counts allocations on the host.
#pragma once

#include <cstdint>

namespace warpfuse::test {

// Calls of any operator new so far, on all threads. Under a sanitizer, calls of malloc count too.
uint64_t host_allocations();

}  // namespace warpfuse::test
