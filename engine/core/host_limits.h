// How much of the machine this process may use, inside a container or out of one.
#pragma once

#include <cstddef>
#include <string>

namespace warpfuse {

// Both read /proc and /sys/fs/cgroup (version 1 or 2) under `root`.

// The processors in the affinity mask, or the control group's quota if that is less. At least 1.
int usable_cores(const std::string& root = "");

// Memory that can be had without swapping. Cached files count, since the system gives them up.
size_t available_host_bytes(const std::string& root = "");

}  // namespace warpfuse
