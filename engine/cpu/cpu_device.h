// The CPU back end's front door.
#pragma once

#include <memory>

#include "cpu/kernels.h"
#include "model/backend.h"

namespace warpfuse {

// 0 threads means the cores that this process may use.
std::unique_ptr<Device> open_cpu_device(int threads,
                                        const cpu::Kernels& kernels = cpu::chosen_kernels());

}  // namespace warpfuse
