// The length of the soak tests.
#pragma once

namespace warpfuse {

// A soak is long to meet rare orders of events and to show slow leaks. AddressSanitizer makes a
// request ten times slower, and finds a leak of any size by itself.
#ifdef __SANITIZE_ADDRESS__
inline constexpr int kSoakRequests = 2000;
#else
inline constexpr int kSoakRequests = 10'000;
#endif

}  // namespace warpfuse
