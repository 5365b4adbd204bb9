// The CPU back end's front door.
#pragma once

#include <memory>

#include "model/backend.h"

namespace warpfuse {

enum class CpuKernels : uint8_t {
  kBest,       // the widest that this processor runs
  kReference,  // the plain twin of every stage, which is its specification
};

// 0 threads means the cores that this process may use.
std::unique_ptr<Device> open_cpu_device(int threads, CpuKernels kernels = CpuKernels::kBest);

}  // namespace warpfuse
