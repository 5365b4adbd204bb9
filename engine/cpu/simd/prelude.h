// What an instruction set's file includes before it turns its instructions on.
//
// The kernels are written once, in the headers of this folder, with the compiler's vector types and
// operators. Each .cpp file defines what those lack, and then includes simd/table.h:
//
//   kLanes, kRegisters          floats in a vector, and vector registers
//   fused(a, b, c)              a × b + c
//   any(mask)                   whether any lane is not zero
//   from_halves, to_halves      FP16
//   from_bytes, from_shorts     each lane's signed byte as 16 bits, or its 16 bits as 32
//   load_ints                   each lane's byte, signed or not, as 32 bits
//   look_up(table, indices)     each byte, which is below 16, replaced by that entry of the table
//   dot_pairs(sums, codes, x)   sums + each lane's two 16-bit codes · x[0, 1]
//   Quads::dot(sums, codes, x)  sums + (each lane's four bytes - kOffset) · x's four signed ones;
//                               Quads is void where no instruction does that
//
// Instructions are turned on for a region, not by a flag. With a flag, the linker could pick that
// file's copy of a shared inline function for the whole program. So every shared header that the
// kernels use is included here, and no function outside the region may take or return a vector.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>

#include "cpu/simd/tables.h"

#define WARPFUSE_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define WARPFUSE_BEGIN_TARGET(features) \
  WARPFUSE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define WARPFUSE_END_TARGET WARPFUSE_PRAGMA(clang attribute pop)
#else
#define WARPFUSE_BEGIN_TARGET(features) \
  WARPFUSE_PRAGMA(GCC push_options) WARPFUSE_PRAGMA(GCC target features)
#define WARPFUSE_END_TARGET WARPFUSE_PRAGMA(GCC pop_options)
#endif

// Keeps a tile in registers. A sanitizer keeps it in memory anyway, and would compile for minutes.
#ifdef __SANITIZE_ADDRESS__
#define WARPFUSE_UNROLL
#else
#define WARPFUSE_UNROLL WARPFUSE_PRAGMA(GCC unroll 16)
#endif

namespace warpfuse::cpu {

template <class Element, int kCount>
using Vector [[gnu::vector_size(kCount * sizeof(Element))]] = Element;

inline int32_t word_at(const void* source) {
  int32_t word;
  std::memcpy(&word, source, sizeof word);
  return word;
}

}  // namespace warpfuse::cpu
