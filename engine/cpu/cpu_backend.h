// The Backend that runs a step on the calling thread and a pool of others.
#pragma once

#include <memory>

#include "cpu/kernels.h"
#include "model/backend.h"

namespace warpfuse::cpu {

struct Processor {
  int threads;
  const Kernels& kernels;
};

MemoryUse backend_memory(const Plan& plan, const BackendConfig& config, Processor processor);

std::unique_ptr<Backend> load_backend(const Plan& plan, const BackendConfig& config,
                                      Processor processor);

}  // namespace warpfuse::cpu
