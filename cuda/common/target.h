// The GPU generation that device code is being compiled for. Each gets the kernels that it will
// run, and empty ones in place of the others. Host code asks a LaunchContext instead.
#pragma once

namespace warpfuse::cuda {

// With wgmma: sm_90a.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kCompiledForSm90 = true;
#else
inline constexpr bool kCompiledForSm90 = false;
#endif

// Without BF16, cp.async or mbarriers, and with 64 KB of shared memory.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
inline constexpr bool kCompiledForSm75 = true;
#else
inline constexpr bool kCompiledForSm75 = false;
#endif

}  // namespace warpfuse::cuda
