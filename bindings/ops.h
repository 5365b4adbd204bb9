// What the bindings of the single operations share between the CPU and the GPU.
#pragma once

#include <cstdint>

#include "bindings/gil.h"
#include "ops/shared_pool.h"
#include "ops/weights.h"

namespace warpfuse {

template <class Element>
Element* pointer_to(uintptr_t address) {
  return reinterpret_cast<Element*>(address);
}

template <class Operation>
auto on_cpu(const Operation& operation, bool reference = false) {
  static const cpu::Kernels& chosen = cpu::chosen_kernels();
  const WithoutGil released;
  const ops::SharedPool pool;
  return operation(ops::Cpu{reference ? cpu::kReferenceKernels : chosen, pool.get()});
}

}  // namespace warpfuse
