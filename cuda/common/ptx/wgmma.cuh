// Hopper's asynchronous tensor-core product, which the four warps of a warpgroup issue together.
//
// The result is 64 by N. Warp w holds its rows 16w to 16w + 15, as N / 8 accumulators of an MMA.
#pragma once

#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/ptx/warp.cuh"

namespace warpfuse::cuda::ptx {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kSwizzleBytes = 8 * kBlockRowBytes;  // to which an operand must be aligned

// In a form that shows the compiler that it is the same for a whole warp.
__device__ __forceinline__ int warpgroup_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupThreads, 0);
}

// wgmma's descriptor of an operand of swizzled blocks in shared memory.
struct MatrixDescriptor {
  uint64_t bits;

  // Rows of 128 bytes that follow each other from `address` on. Where an operand is transposed and
  // wider than that, its next 64 elements are `chunk_bytes` further.
  __device__ __forceinline__ static MatrixDescriptor at(uint32_t address, int chunk_bytes = 16) {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kEightRows = uint64_t{kSwizzleBytes / 16} << 32;
    return {kSwizzle128 | kEightRows | (chunk_bytes / 16 << 16 | (address & 0x3ffffU) / 16)};
  }

  __device__ __forceinline__ MatrixDescriptor operator+(int bytes) const {
    return {bits + bytes / 16};
  }
};

// Stops the compiler from moving uses of registers across the point where a product owns them.
template <class Sum, int kCount>
__device__ __forceinline__ void fence_operands(Sum (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_same_v<Sum, float>) {
      asm volatile("" : "+f"(sums[i])::"memory");
    } else {
      asm volatile("" : "+r"(sums[i])::"memory");
    }
  }
}

// Zeroes accumulators. Without the fence, the compiler serialises the wgmmas that use them.
template <class Sum, int kCount>
__device__ __forceinline__ void clear(Sum (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = 0;
  fence_operands(sums);
}

// Comes between writing a product's registers and issuing it.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// PTX wants every accumulator spelt out.
// clang-format off
#define WARPFUSE_SUMS_4(AS, i) AS(sums[i]), AS(sums[i + 1]), AS(sums[i + 2]), AS(sums[i + 3])
#define WARPFUSE_SUMS_16(AS, i) WARPFUSE_SUMS_4(AS, i), WARPFUSE_SUMS_4(AS, i + 4), \
  WARPFUSE_SUMS_4(AS, i + 8), WARPFUSE_SUMS_4(AS, i + 12)
#define WARPFUSE_SUMS_32(AS, i) WARPFUSE_SUMS_16(AS, i), WARPFUSE_SUMS_16(AS, i + 16)
#define WARPFUSE_SUMS_N16(AS) WARPFUSE_SUMS_4(AS, 0), WARPFUSE_SUMS_4(AS, 4)
#define WARPFUSE_SUMS_N32(AS) WARPFUSE_SUMS_16(AS, 0)
#define WARPFUSE_SUMS_N64(AS) WARPFUSE_SUMS_32(AS, 0)
#define WARPFUSE_SUMS_N128(AS) WARPFUSE_SUMS_N64(AS), WARPFUSE_SUMS_32(AS, 32)
#define WARPFUSE_SUMS_N256(AS) \
  WARPFUSE_SUMS_N128(AS), WARPFUSE_SUMS_32(AS, 64), WARPFUSE_SUMS_32(AS, 96)
#define WARPFUSE_NAMES_N16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define WARPFUSE_NAMES_N32 WARPFUSE_NAMES_N16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WARPFUSE_NAMES_N64 WARPFUSE_NAMES_N32 ", " \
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
#define WARPFUSE_WGMMA_OF(KIND, AS, N, ADDS, OPERANDS, ...)                                 \
  if constexpr (2 * kCount == N) {                                                          \
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, " ADDS ", 0;"                        \
                 "wgmma.mma_async.sync.aligned.m64n" #N KIND " {" WARPFUSE_NAMES_N##N "}, " \
                 OPERANDS "; }"                                                             \
                 : WARPFUSE_SUMS_N##N(AS) : "r"(uint32_t{adds}), __VA_ARGS__);              \
  }
#define WARPFUSE_WGMMA_FROM_SHARED(KIND)                                                    \
  WARPFUSE_WGMMA_OF(KIND, "+f", 32, "%16", "%17, %18, adds, 1, 1, 0, 0", WARPFUSE_SHARED)   \
  WARPFUSE_WGMMA_OF(KIND, "+f", 64, "%32", "%33, %34, adds, 1, 1, 0, 0", WARPFUSE_SHARED)   \
  WARPFUSE_WGMMA_OF(KIND, "+f", 128, "%64", "%65, %66, adds, 1, 1, 0, 0", WARPFUSE_SHARED)  \
  WARPFUSE_WGMMA_OF(KIND, "+f", 256, "%128", "%129, %130, adds, 1, 1, 0, 0", WARPFUSE_SHARED)
#define WARPFUSE_SHARED "l"(a.bits), "l"(b.bits)
#define WARPFUSE_WGMMA_FROM_REGISTERS(KIND, AS, FLAGS)                                      \
  WARPFUSE_WGMMA_OF(KIND, AS, 16, "%8", "{%9, %10, %11, %12}, %13, adds" FLAGS,             \
                    WARPFUSE_REGISTERS)                                                     \
  WARPFUSE_WGMMA_OF(KIND, AS, 32, "%16", "{%17, %18, %19, %20}, %21, adds" FLAGS,           \
                    WARPFUSE_REGISTERS)                                                     \
  WARPFUSE_WGMMA_OF(KIND, AS, 64, "%32", "{%33, %34, %35, %36}, %37, adds" FLAGS,           \
                    WARPFUSE_REGISTERS)                                                     \
  WARPFUSE_WGMMA_OF(KIND, AS, 128, "%64", "{%65, %66, %67, %68}, %69, adds" FLAGS,          \
                    WARPFUSE_REGISTERS)                                                     \
  WARPFUSE_WGMMA_OF(KIND, AS, 256, "%128", "{%129, %130, %131, %132}, %133, adds" FLAGS,    \
                    WARPFUSE_REGISTERS)
#define WARPFUSE_REGISTERS \
  "r"(a.reg[0]), "r"(a.reg[1]), "r"(a.reg[2]), "r"(a.reg[3]), "l"(b.bits)

// sums = a bᵀ over 16 elements, plus the old sums if `adds`. N is 32, 64, 128 or 256.
template <class T, int kCount>
__device__ __forceinline__ void wgmma(float (&sums)[kCount], MatrixDescriptor a, MatrixDescriptor b,
                                      bool adds) {
  if constexpr (std::is_same_v<T, __half>) {
    WARPFUSE_WGMMA_FROM_SHARED("k16.f32.f16.f16")
  } else {
    WARPFUSE_WGMMA_FROM_SHARED("k16.f32.bf16.bf16")
  }
}

// The same with each warp's rows of `a` in registers, and N from 16 on. A transposed `b` has a row
// for each element.
template <class T, bool kTransposed = false, int kCount>
__device__ __forceinline__ void wgmma(float (&sums)[kCount], const Fragment& a, MatrixDescriptor b,
                                      bool adds) {
  constexpr bool kHalf = std::is_same_v<T, __half>;
  if constexpr (kHalf && kTransposed) {
    WARPFUSE_WGMMA_FROM_REGISTERS("k16.f32.f16.f16", "+f", ", 1, 1, 1")
  } else if constexpr (kHalf) {
    WARPFUSE_WGMMA_FROM_REGISTERS("k16.f32.f16.f16", "+f", ", 1, 1, 0")
  } else if constexpr (kTransposed) {
    WARPFUSE_WGMMA_FROM_REGISTERS("k16.f32.bf16.bf16", "+f", ", 1, 1, 1")
  } else {
    WARPFUSE_WGMMA_FROM_REGISTERS("k16.f32.bf16.bf16", "+f", ", 1, 1, 0")
  }
}

// Over 32 bytes, which are E4M3 for float sums and signed integers for int sums. The float sums
// keep only about 14 significant bits.
template <class Sum, int kCount>
__device__ __forceinline__ void wgmma_8bit(Sum (&sums)[kCount], const Fragment& a, MatrixDescriptor b,
                                            bool adds) {
  if constexpr (std::is_same_v<Sum, float>) {
    WARPFUSE_WGMMA_FROM_REGISTERS("k32.f32.e4m3.e4m3", "+f", ", 1, 1")
  } else {
    WARPFUSE_WGMMA_FROM_REGISTERS("k32.s32.s8.s8", "+r", "")
  }
}
// clang-format on

// A whole warpgroup gives up registers, or waits to get more. Before sm_90a it keeps its own.
template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
#endif
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
#endif
}

}  // namespace warpfuse::cuda::ptx
