// The warp-wide tensor-core product, and loads of its operands from swizzled blocks.
//
// With g = lane / 4 and t = lane % 4, an accumulator holds (g, 2t), (g, 2t + 1), (g + 8, 2t) and
// (g + 8, 2t + 1) of a 16 by 8 result.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "cuda/common/layout.h"
#include "cuda/common/ptx/warp.cuh"
#include "cuda/common/target.h"

namespace warpfuse::cuda::ptx {

// 16 by 16 elements as four 8 by 8 quarters: top left, bottom left, top right, bottom right.
struct Fragment {
  uint32_t reg[4];
};

// Each lane gives the address of one row of one 8 by 8 matrix.
__device__ __forceinline__ Fragment ldmatrix(uint32_t row_address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.reg[0]), "=r"(f.reg[1]), "=r"(f.reg[2]), "=r"(f.reg[3])
               : "r"(row_address)
               : "memory");
  return f;
}

// Only the first kCount of those four matrices.
template <int kCount>
__device__ __forceinline__ void ldmatrix_into(Fragment& f, uint32_t row_address) {
  if constexpr (kCount == 1) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
                 : "=r"(f.reg[0])
                 : "r"(row_address)
                 : "memory");
  } else if constexpr (kCount == 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(f.reg[0]), "=r"(f.reg[1])
                 : "r"(row_address)
                 : "memory");
  } else {
    static_assert(kCount == 0);
  }
}

// As ldmatrix(), and each matrix is transposed.
__device__ __forceinline__ Fragment ldmatrix_trans(uint32_t row_address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.reg[0]), "=r"(f.reg[1]), "=r"(f.reg[2]), "=r"(f.reg[3])
               : "r"(row_address)
               : "memory");
  return f;
}

// Transposes one 8 by 8 matrix across the warp.
__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Each lane gives the address of what is one column of one 8 by 8 matrix here. From sm_90 on.
__device__ __forceinline__ void stmatrix_trans(uint32_t address, const Fragment& f) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(f.reg[0]), "r"(f.reg[1]), "r"(f.reg[2]), "r"(f.reg[3])
      : "memory");
}

__device__ __forceinline__ uint32_t fragment_row(uint32_t block, int step) {
  const int lane = lane_index();
  return block + 2 * index_in_block(lane % 16, step * 16 + lane / 16 * 8);
}

// Columns 16 step to 16 step + 15 of the block at a shared address.
__device__ __forceinline__ Fragment load_fragment(uint32_t block, int step) {
  return ldmatrix(fragment_row(block, step));
}

// The same elements as two B operands, each in neighbouring registers: top left, top right, bottom
// left, bottom right.
__device__ __forceinline__ Fragment load_b_fragment(uint32_t block, int step) {
  const int lane = lane_index();
  return ldmatrix(block +
                  2 * index_in_block(lane / 16 * 8 + lane % 8, step * 16 + lane / 8 % 2 * 8));
}

// The same for the transpose of those elements.
__device__ __forceinline__ Fragment load_b_fragment_transposed(uint32_t block, int step) {
  return ldmatrix_trans(fragment_row(block, step));
}

// Half of mma()'s K, in FP16: all that sm_75 takes at once.
__device__ __forceinline__ void mma_k8(float (&sums)[4], uint32_t a_top, uint32_t a_bottom,
                                       uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a_top), "r"(a_bottom), "r"(b));
}

// sums += a bᵀ, where b is 8 rows of 16 elements in two halves.
template <class T>
__device__ __forceinline__ void mma(float (&sums)[4], const Fragment& a, uint32_t b_left,
                                    uint32_t b_right) {
  if constexpr (kCompiledForSm75) {
    if (!std::is_same_v<T, __half>) __trap();
    mma_k8(sums, a.reg[0], a.reg[1], b_left);
    mma_k8(sums, a.reg[2], a.reg[3], b_right);
  } else if constexpr (std::is_same_v<T, __half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.reg[0]), "r"(a.reg[1]), "r"(a.reg[2]), "r"(a.reg[3]), "r"(b_left), "r"(b_right));
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.reg[0]), "r"(a.reg[1]), "r"(a.reg[2]), "r"(a.reg[3]), "r"(b_left), "r"(b_right));
  }
}

// The same for a B fragment: sums[0] is for its top half.
template <class T>
__device__ __forceinline__ void mma(float (&sums)[2][4], const Fragment& a, const Fragment& b) {
  mma<T>(sums[0], a, b.reg[0], b.reg[1]);
  mma<T>(sums[1], a, b.reg[2], b.reg[3]);
}

}  // namespace warpfuse::cuda::ptx
