#include "cpu/cpu_device.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <stdexcept>

#include "core/error.h"
#include "core/host_limits.h"
#include "core/host_memory.h"
#include "core/thread_pool.h"
#include "cpu/cpu_backend.h"
#include "cpu/page_pool.h"

namespace warpfuse::cpu {
namespace {

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

// Under `ulimit -v`. The pool's whole limit is mapped at load, though it has no memory yet.
size_t free_address_space() {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &limit);
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return limit.rlim_cur - std::min<size_t>(limit.rlim_cur, pages * sysconf(_SC_PAGESIZE));
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(Processor processor) : processor_(processor) {}

  std::string name() const override { return "cpu"; }

  std::string description() const override {
    return concat(processor_name(), ", ", processor_.threads,
                  processor_.threads == 1 ? " thread, " : " threads, ", processor_.kernels.name,
                  " kernels");
  }

  size_t free_bytes() const override {
    return std::min(available_host_bytes(), free_address_space());
  }

  bool asynchronous() const override { return false; }

  // A tenth of a second on a recent core with AVX2.
  double prompt_work_per_step() const override { return 3e9 * processor_.threads; }

  double cost_of_row() const override { return 0.1; }

  // The C library's search for a byte that is absent is a read at the processor's full width.
  double measure_bandwidth() const override {
    constexpr size_t kTaskBytes = size_t{1} << 20;
    constexpr int kRounds = 5;
    const int tasks = static_cast<int>(std::clamp<size_t>(free_bytes() / 4 / kTaskBytes, 1, 1024));
    const HostMemory memory(tasks * kTaskBytes);
    ThreadPool pool(processor_.threads);
    const auto piece = [&](int task) { return memory.data() + task * kTaskBytes; };
    pool.parallel_for(tasks, [&](int task) { std::memset(piece(task), 1, kTaskBytes); });

    double best = 0;
    for (int round = 0; round < kRounds; ++round) {
      const auto start = std::chrono::steady_clock::now();
      pool.parallel_for(tasks, [&](int task) {
        [[maybe_unused]] const void* volatile found = std::memchr(piece(task), 0, kTaskBytes);
      });
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      best = std::max(best, static_cast<double>(memory.size()) / time.count());
    }
    return best;
  }

  int state_pages(const Plan& plan, const BackendConfig& config) const override {
    return cpu::state_pages(plan, config);
  }

  MemoryUse memory_for(const Plan& plan, const BackendConfig& config) const override {
    return backend_memory(plan, config, processor_);
  }

  std::unique_ptr<Backend> load(const Plan& plan, const BackendConfig& config) const override {
    return load_backend(plan, config, processor_);
  }

 private:
  Processor processor_;
};

}  // namespace
}  // namespace warpfuse::cpu

namespace warpfuse {

std::unique_ptr<Device> open_cpu_device(int threads, const cpu::Kernels& kernels) {
  if (threads < 0) {
    fail<std::invalid_argument>("threads is ", threads,
                                ", but must be positive, or 0 for every core");
  }
  return std::make_unique<cpu::CpuDevice>(
      cpu::Processor{threads == 0 ? usable_cores() : threads, kernels});
}

}  // namespace warpfuse
