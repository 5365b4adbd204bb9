// Surviving the SIGBUS that comes of reading a mapping beyond the end of its file.
#pragma once

#include <atomic>
#include <csignal>
#include <cstddef>
#include <span>

namespace warpfuse {

// After a fault in `mapping`, on any thread, all of it reads as zeros. The process's own handler of
// SIGBUS gets every other fault, and is put back when the last guard goes.
class BusGuard {
 public:
  explicit BusGuard(std::span<std::byte> mapping);
  BusGuard(const BusGuard&) = delete;
  BusGuard& operator=(const BusGuard&) = delete;
  ~BusGuard();

  bool faulted() const { return faulted_; }

 private:
  static bool is_installed();
  static void handle(int number, siginfo_t* info, void* context);
  bool absorb(const void* address);

  std::span<std::byte> mapping_;
  std::atomic<bool> faulted_ = false;
};

}  // namespace warpfuse
