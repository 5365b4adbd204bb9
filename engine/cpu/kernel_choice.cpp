#include <strings.h>

#include <cstdlib>
#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "core/error.h"
#include "core/join.h"
#include "cpu/kernels.h"
#include "cpu/simd/tables.h"

namespace warpfuse::cpu {
namespace {

#ifdef __x86_64__

bool has_avx2() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool has_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}

#endif

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> all;
#ifdef __x86_64__
  if (has_avx2() && has_avx512()) all.push_back(&kAvx512Kernels);
  if (has_avx2()) all.push_back(&kAvx2Kernels);
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) all.push_back(&kNeonKernels);
#endif
  all.push_back(&kPortableKernels);
  return all;
}

const Kernels& chosen_kernels() {
  const std::vector<const Kernels*> all = supported_kernels();
  const char* wanted = std::getenv("WARPFUSE_CPU_KERNELS");
  if (wanted == nullptr || *wanted == '\0') return *all.front();
  for (const Kernels* kernels : all) {
    if (strcasecmp(kernels->name, wanted) == 0) return *kernels;
  }
  fail<std::invalid_argument>("WARPFUSE_CPU_KERNELS is \"", wanted, "\", but this processor runs ",
                              join(all, ", ", [](const Kernels* each) { return each->name; }),
                              "; name one of those, or unset it");
}

}  // namespace warpfuse::cpu
