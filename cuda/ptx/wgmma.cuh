// Hopper's asynchronous tensor-core product, which the four warps of a warpgroup issue together.
//
// The result is 64 by N. Warp w holds its rows 16w to 16w + 15, as N / 8 accumulators of an MMA.
#pragma once

#include "cuda/ptx/mma.cuh"

namespace warpfuse::cuda::ptx {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kSwizzleBytes = 8 * kLineBytes;  // to which an operand must be aligned

// Describes an operand of swizzled blocks in shared memory.
struct SharedOperand {
  uint64_t bits;

  // Lines that follow each other from `address` on. Where an operand is transposed and wider than a
  // line, its next 64 elements are `slab_bytes` further.
  __device__ __forceinline__ static SharedOperand at(uint32_t address, int slab_bytes = 16) {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kEightLines = uint64_t{kSwizzleBytes / 16} << 32;
    return {kSwizzle128 | kEightLines | (slab_bytes / 16 << 16 | (address & 0x3ffffU) / 16)};
  }

  __device__ __forceinline__ SharedOperand operator+(int bytes) const {
    return {bits + bytes / 16};
  }
};

// Stops the compiler from moving uses of registers across the point where a product owns them.
template <int kCount>
__device__ __forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

// Comes between writing a product's registers and issuing it.
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// PTX wants every accumulator spelt out.
// clang-format off
#define WARPFUSE_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define WARPFUSE_SUMS_16(i) \
  WARPFUSE_SUMS_4(i), WARPFUSE_SUMS_4(i + 4), WARPFUSE_SUMS_4(i + 8), WARPFUSE_SUMS_4(i + 12)
#define WARPFUSE_SUMS_N64 WARPFUSE_SUMS_16(0), WARPFUSE_SUMS_16(16)
#define WARPFUSE_SUMS_N128 WARPFUSE_SUMS_N64, WARPFUSE_SUMS_16(32), WARPFUSE_SUMS_16(48)
#define WARPFUSE_SUMS_N256 WARPFUSE_SUMS_N128, \
  WARPFUSE_SUMS_16(64), WARPFUSE_SUMS_16(80), WARPFUSE_SUMS_16(96), WARPFUSE_SUMS_16(112)
#define WARPFUSE_NAMES_N64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WARPFUSE_NAMES_N128 WARPFUSE_NAMES_N64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WARPFUSE_NAMES_N256 WARPFUSE_NAMES_N128 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// `ADDS` and `OPERANDS` name the inputs, which are numbered on from the accumulators.
#define WARPFUSE_WGMMA_OF(TYPE, N, ADDS, OPERANDS, ...)                             \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, " ADDS ", 0;"                  \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" \
               WARPFUSE_NAMES_N##N "}, " OPERANDS "; }"                             \
               : WARPFUSE_SUMS_N##N : "r"(uint32_t{adds}), __VA_ARGS__)
#define WARPFUSE_WGMMA(N, ...)                 \
  if constexpr (2 * kCount == N) {             \
    if constexpr (std::is_same_v<T, __half>) { \
      WARPFUSE_WGMMA_OF("f16", N, __VA_ARGS__);  \
    } else {                                   \
      WARPFUSE_WGMMA_OF("bf16", N, __VA_ARGS__); \
    }                                          \
  }

// sums = a bᵀ over 16 elements, plus the old sums if `adds`. N is 64, 128 or 256.
template <class T, int kCount>
__device__ __forceinline__ void wgmma(float (&sums)[kCount], SharedOperand a, SharedOperand b,
                                      bool adds) {
  WARPFUSE_WGMMA(64, "%32", "%33, %34, adds, 1, 1, 0, 0", "l"(a.bits), "l"(b.bits))
  WARPFUSE_WGMMA(128, "%64", "%65, %66, adds, 1, 1, 0, 0", "l"(a.bits), "l"(b.bits))
  WARPFUSE_WGMMA(256, "%128", "%129, %130, adds, 1, 1, 0, 0", "l"(a.bits), "l"(b.bits))
}

// The same with each warp's rows of `a` in registers. A transposed `b` has a line per element.
template <class T, bool kTransposed = false, int kCount>
__device__ __forceinline__ void wgmma(float (&sums)[kCount], const Fragment& a, SharedOperand b,
                                      bool adds) {
#define WARPFUSE_INPUTS "r"(a.quarter[0]), "r"(a.quarter[1]), "r"(a.quarter[2]), \
                        "r"(a.quarter[3]), "l"(b.bits), "n"(int{kTransposed})
  WARPFUSE_WGMMA(64, "%32", "{%33, %34, %35, %36}, %37, adds, 1, 1, %38", WARPFUSE_INPUTS)
  WARPFUSE_WGMMA(128, "%64", "{%65, %66, %67, %68}, %69, adds, 1, 1, %70", WARPFUSE_INPUTS)
  WARPFUSE_WGMMA(256, "%128", "{%129, %130, %131, %132}, %133, adds, 1, 1, %134", WARPFUSE_INPUTS)
}
// clang-format on

// A whole warpgroup gives up registers, or waits to get more.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace warpfuse::cuda::ptx
