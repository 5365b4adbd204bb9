// NEON with the dot products of Armv8.2: Cortex-A55 and A75, Graviton 2, Apple's M1, and later.
#ifdef __aarch64__

#include <arm_neon.h>

#include "cpu/simd/prelude.h"

#ifdef __clang__
WARPFUSE_BEGIN_TARGET("dotprod")
#else
WARPFUSE_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

namespace warpfuse::cpu {
namespace {

constexpr int kLanes = 4;
constexpr int kRegisters = 32;

using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Shorts = Vector<int16_t, kLanes>;

Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)) != 0; }

Floats from_halves(Shorts bits) { return vcvt_f32_f16(float16x4_t(bits)); }

Shorts to_halves(Floats values) { return Shorts(vcvt_f16_f32(values)); }

int8x16_t spread(const void* word) { return int8x16_t(vdupq_n_s32(word_at(word))); }

Shorts from_bytes(const int8_t* bytes) {
  return vget_low_s16(vmovl_s8(vget_low_s8(spread(bytes))));
}

Ints from_shorts(Shorts bits) { return Ints(vmovl_u16(uint16x4_t(bits))); }

Ints load_ints(const int8_t* bytes) { return vmovl_s16(from_bytes(bytes)); }
Ints load_ints(const uint8_t* bytes) {
  return load_ints(reinterpret_cast<const int8_t*>(bytes)) & 0xff;
}

Ints look_up(const uint8_t* table, Ints indices) {
  return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}

// A tile's rows share the two narrowings.
Ints dot_pairs(Ints sums, Ints codes, const int16_t* x) {
  const int16x8_t pair = int16x8_t(spread(x));
  sums = vmlal_laneq_s16(sums, vmovn_s32(codes), pair, 0);
  return vmlal_laneq_s16(sums, vshrn_n_s32(codes, 16), pair, 1);
}

struct Quads {
  static constexpr int kOffset = 128;  // both sides must be signed

  static Ints dot(Ints sums, Ints codes, const uint32_t* x) {
    return vdotq_s32(sums, veorq_s8(int8x16_t(codes), vdupq_n_s8(-kOffset)), spread(x));
  }
};

}  // namespace
}  // namespace warpfuse::cpu

#include "cpu/simd/table.h"

WARPFUSE_END_TARGET

constinit const warpfuse::cpu::Kernels warpfuse::cpu::kNeonKernels = table_named("NEON");

#endif
