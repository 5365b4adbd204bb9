// Global memory: words and counters that CTAs exchange while they run, and predicated accesses.
#pragma once

#include <cstdint>

namespace warpfuse::cuda::ptx {

// 4, 8 or 16 bytes. Each word is atomic by itself, and nothing else is ordered by it.
template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t word[kCount];
};

template <class Value>
using WordsOf = Words<sizeof(Value) / 4>;

// Leaves `value` as it is unless `wanted`.
template <int kCount>
__device__ __forceinline__ void load_relaxed(Words<kCount>& value, const void* from, bool wanted) {
  auto& w = value.word;
  const uint32_t flag = wanted;
  if constexpr (kCount == 1) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.gpu.global.b32 %0, [%1]; }"
                 : "+r"(w[0])
                 : "l"(from), "r"(flag));
  } else if constexpr (kCount == 2) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0;"
        "@p ld.relaxed.gpu.global.v2.b32 {%0, %1}, [%2]; }"
        : "+r"(w[0]), "+r"(w[1])
        : "l"(from), "r"(flag));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0;"
        "@p ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
        : "l"(from), "r"(flag));
  }
}

template <int kCount>
__device__ __forceinline__ void store_relaxed(void* to, const Words<kCount>& value) {
  const auto& w = value.word;
  if constexpr (kCount == 1) {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(w[0]));
  } else if constexpr (kCount == 2) {
    asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(w[0]), "r"(w[1]));
  } else {
    asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(w[0]),
                 "r"(w[1]), "r"(w[2]), "r"(w[3]));
  }
}

__device__ __forceinline__ void increment_release(uint64_t* counter) {
  asm volatile("red.release.gpu.global.add.u64 [%0], 1;" ::"l"(counter) : "memory");
}

// Returns the old value.
__device__ __forceinline__ uint64_t increment_acquire_release(uint64_t* counter) {
  uint64_t old;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;"
               : "=l"(old)
               : "l"(counter)
               : "memory");
  return old;
}

__device__ __forceinline__ uint64_t load_acquire(const uint64_t* counter) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(counter) : "memory");
  return value;
}

// These do without a branch, which would keep the compiler from overlapping their neighbours.

// Zeros unless `wanted`. It bypasses L1.
template <class Value>
__device__ __forceinline__ Value load_if(bool wanted, const void* from) {
  WordsOf<Value> words{};
  load_relaxed(words, from, wanted);
  Value value;
  memcpy(&value, &words, sizeof value);
  return value;
}

__device__ __forceinline__ float2 load_constant_if(bool wanted, const float2* from,
                                                   float2 otherwise) {
  asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.v2.f32 {%0, %1}, [%3]; }"
      : "+f"(otherwise.x), "+f"(otherwise.y)
      : "r"(uint32_t{wanted}), "l"(from));
  return otherwise;
}

template <class Value>
__device__ __forceinline__ void store_if(bool wanted, void* to, Value value) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b%3 [%1], %2; }" ::"r"(uint32_t{wanted}),
      "l"(to), "l"(bits), "n"(8 * sizeof value)
      : "memory");
}

}  // namespace warpfuse::cuda::ptx
