#include "core/bus_guard.h"

#include <sys/mman.h>

#include <functional>
#include <mutex>
#include <set>

namespace warpfuse {
namespace {

// The handler may lock this, since no thread reads a mapping while it holds the lock.
struct Guards {
  std::mutex mutex;
  std::set<BusGuard*> all;
  struct sigaction previous = {};
};

// Never destroyed, since a load may go on while the process exits.
Guards& guards() {
  static auto* const kGuards = new Guards;
  return *kGuards;
}

}  // namespace

BusGuard::BusGuard(std::span<std::byte> mapping) : mapping_(mapping) {
  const std::lock_guard lock(guards().mutex);
  guards().all.insert(this);
  if (guards().all.size() > 1 || is_installed()) return;
  struct sigaction action = {};
  action.sa_sigaction = handle;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, &guards().previous);
}

BusGuard::~BusGuard() {
  const std::lock_guard lock(guards().mutex);
  guards().all.erase(this);
  if (guards().all.empty() && is_installed()) sigaction(SIGBUS, &guards().previous, nullptr);
}

// Others may have replaced the handler, or put it back, since.
bool BusGuard::is_installed() {
  struct sigaction current = {};
  sigaction(SIGBUS, nullptr, &current);
  return current.sa_sigaction == handle;
}

// Returning repeats the instruction that faulted. A signal that was sent must be sent again.
void BusGuard::handle(int number, siginfo_t* info, void* /*context*/) {
  if (info->si_code == BUS_ADRERR) {
    const std::lock_guard lock(guards().mutex);
    for (BusGuard* guard : guards().all) {
      if (guard->absorb(info->si_addr)) return;
    }
  }
  sigaction(number, &guards().previous, nullptr);
  if (info->si_code <= 0) raise(number);
}

bool BusGuard::absorb(const void* address) {
  const std::less<const void*> before;
  if (before(address, mapping_.data()) || !before(address, mapping_.data() + mapping_.size())) {
    return false;
  }
  faulted_ = true;
  return mmap(mapping_.data(), mapping_.size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
              -1, 0) != MAP_FAILED;
}

}  // namespace warpfuse
