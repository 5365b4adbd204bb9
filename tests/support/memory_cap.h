// A cap on the process's address space, to show that some work needs little memory.
#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>

namespace warpfuse::test {

// While it lives, the process can map only `megabytes` more, and an allocation beyond that fails.
// Under a sanitizer small blocks escape it, since their space is reserved at start-up.
class MemoryCap {
 public:
  explicit MemoryCap(rlim_t megabytes) {
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    getrlimit(RLIMIT_AS, &before_);
    const rlim_t bytes = pages * sysconf(_SC_PAGESIZE) + (megabytes << 20);
    const rlimit cap{std::min(bytes, before_.rlim_cur), before_.rlim_max};
    if (pages == 0 || setrlimit(RLIMIT_AS, &cap) != 0) {
      throw std::system_error(errno, std::generic_category(), "cannot cap the address space");
    }
  }
  MemoryCap(const MemoryCap&) = delete;
  MemoryCap& operator=(const MemoryCap&) = delete;
  ~MemoryCap() { setrlimit(RLIMIT_AS, &before_); }

 private:
  rlimit before_{};
};

}  // namespace warpfuse::test
