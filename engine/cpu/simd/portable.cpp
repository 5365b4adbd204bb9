// For any processor: the compiler uses what vectors its baseline has.
#include "cpu/simd/prelude.h"

namespace warpfuse::cpu {
namespace {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;

using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Shorts = Vector<int16_t, kLanes>;

Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }

bool any(Ints mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

Shorts from_bytes(const int8_t* bytes) { return Shorts{bytes[0], bytes[1], bytes[2], bytes[3]}; }

Ints from_shorts(Shorts bits) {
  return __builtin_convertvector(Vector<uint16_t, kLanes>(bits), Ints);
}

template <class Byte>
Ints load_ints(const Byte* bytes) {
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}

[[gnu::noinline, gnu::pure]] Ints look_up(const uint8_t* table, Ints indices) {
  auto bytes = Vector<uint8_t, sizeof indices>(indices);
  for (size_t index = 0; index < sizeof bytes; ++index) bytes[index] = table[bytes[index]];
  return Ints(bytes);
}

// A subnormal number gets the smallest exponent, and then loses the leading one that this implies.
Floats from_halves(Shorts bits) {
  const Ints wide = from_shorts(bits);
  const Ints exponent = wide & 0x7c00;
  const Ints rebiased = ((wide & 0x7fff) << 13) + (112 << 23);
  const Ints normal = rebiased + ((exponent == 0x7c00) & (112 << 23));
  const auto subnormal = Ints(Floats(rebiased + (1 << 23)) - 0x1p-14F);
  return Floats((exponent == 0 ? subnormal : normal) | (wide & 0x8000) << 16);
}

Shorts to_halves(Floats values) {
  Shorts bits;
  for (int lane = 0; lane < kLanes; ++lane) {
    bits[lane] = static_cast<int16_t>(float_to_f16(values[lane]));
  }
  return bits;
}

// A code times a level is exact in FP32, and so is the sum of two. Not every baseline multiplies
// 32-bit integers.
Ints dot_pairs(Ints sums, Ints codes, const int16_t* x) {
  const Floats even = __builtin_convertvector(codes & 0xffff, Floats) * static_cast<float>(x[0]);
  const Floats odd = __builtin_convertvector(codes >> 16, Floats) * static_cast<float>(x[1]);
  return sums + __builtin_convertvector(even + odd, Ints);
}

using Quads = void;

}  // namespace
}  // namespace warpfuse::cpu

#include "cpu/simd/table.h"

constinit const warpfuse::cpu::Kernels warpfuse::cpu::kPortableKernels = table_named("portable");
