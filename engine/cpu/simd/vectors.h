// Loads, stores, reductions and the exponential, over the vectors that simd/prelude.h describes.
#pragma once

namespace warpfuse::cpu {
namespace {

using Words = Vector<uint32_t, kLanes>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline Floats splat(float value) { return value - Floats{}; }

inline Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

inline Ints lane_numbers() {
  Ints numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class To>
inline To load_as(const void* source) {
  To values;
  std::memcpy(&values, source, sizeof values);
  return values;
}

template <class From>
inline void store_bits(From values, void* target) {
  std::memcpy(target, &values, sizeof values);
}

inline Floats load(const float* source) { return load_as<Floats>(source); }
inline Floats load(const Half* source) { return from_halves(load_as<Shorts>(source)); }
inline Floats load(const BFloat16* source) {
  return Floats(from_shorts(load_as<Shorts>(source)) << 16);
}

// With a zero above its exponent, a code is an FP16 number 2⁸ times too small, and with a one the
// NaN code is a NaN. That bit starts as a copy of the sign, which only a NaN plus one changes.
inline Floats load(const E4m3* source) {
  const Shorts bits = from_bytes(reinterpret_cast<const int8_t*>(source)) << 7;
  return from_halves(bits ^ ((bits + 0x80) & 0x4000)) * 0x1p8F;
}

inline void store(Floats values, float* target) { store_bits(values, target); }
inline void store(Floats values, Half* target) { store_bits(to_halves(values), target); }
inline void store(Floats values, BFloat16* target) {
  const auto bits = Words(values);
  const Words rounded = values == values ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  store_bits(__builtin_convertvector(rounded >> 16, Shorts), target);
}

// As float_to_e4m3() rounds.
inline void store(Floats values, E4m3* target) {
  const auto absolute = Floats(Ints(values) & 0x7fffffff);
  const Floats magnitude = absolute < kLargestE4m3 ? absolute : splat(kLargestE4m3);
  const auto bits = Ints(magnitude);
  const Ints normal = (bits + 0x7ffff + (bits >> 20 & 1) - (120 << 23)) >> 20;
  const Ints subnormal = Ints(magnitude + 0x1p14F) & 0xf;
  const Ints finite = (magnitude < 0x1p-6F ? subnormal : normal) | (Ints(values) >> 24 & 0x80);
  const Ints codes = values == values ? finite : Ints{} + E4m3::kNan;
  store_bits(__builtin_convertvector(codes, Vector<uint8_t, kLanes>), target);
}

inline Floats rounded_to(DType dtype, Floats values) {
  with_element_type(dtype, [&]<class Element>() {
    Element elements[kLanes];
    store(values, elements);
    values = load(elements);
  });
  return values;
}

// These touch only the first `count` elements, which may be more than a vector holds, or none.

inline Floats load_some(const float* source, ptrdiff_t count, float filler = 0) {
  if (count >= kLanes) [[likely]]
    return load(source);
  float values[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = lane < count ? source[lane] : filler;
  return load(values);
}

inline void store_some(Floats values, float* target, ptrdiff_t count) {
  if (count >= kLanes) [[likely]]
    return store(values, target);
  for (int lane = 0; lane < count; ++lane) target[lane] = values[lane];
}

// These take vectors and numbers alike. With a NaN they give the second.
template <class Value>
inline Value larger(Value a, Value b) {
  return a > b ? a : b;
}

template <class Value>
inline Value smaller(Value a, Value b) {
  return a < b ? a : b;
}

enum class Fold : uint8_t { kSum, kMaximum };

template <Fold kFold, class Values>
inline auto fold(Values values) {
  using Element = std::remove_cvref_t<decltype(values[0])>;
  constexpr int kHalf = sizeof values / sizeof(Element) / 2;
  Vector<Element, kHalf> halves[2];
  std::memcpy(halves, &values, sizeof values);
  const auto folded = kFold == Fold::kSum ? halves[0] + halves[1] : larger(halves[0], halves[1]);
  if constexpr (kHalf == 1) {
    return Element{folded[0]};
  } else {
    return fold<kFold>(folded);
  }
}

template <class Values>
inline auto sum_of(Values values) {
  return fold<Fold::kSum>(values);
}

template <class Values>
inline auto maximum_of(Values values) {
  return fold<Fold::kMaximum>(values);
}

// Compared as integers, a NaN is larger than any number, so it is not lost.
inline Ints magnitude_bits(Floats values) { return Ints(values) & 0x7fffffff; }

// Adding this rounds a float below 2²² to an integer, which the low bits of the sum then hold.
constexpr float kRounder = 0x1.8p23F;

inline Ints round_to_ints(Floats values) {
  return Ints(Words(values + kRounder) - Words(splat(kRounder)));
}

// 0 below -87 and e^88 above 88, the ends of the normal floats. NaN stays NaN.
inline Floats exponential(Floats x) {
  constexpr float kLn2High = 0x1.62e4p-1F;  // so short that its products here are exact
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  x = smaller(splat(88), x);
  const Floats shifted = fused(x, splat(std::numbers::log2e_v<float>), splat(kRounder + 127));
  const Floats twos = shifted - (kRounder + 127);
  const Floats rest = fused(twos, splat(-kLn2Low), fused(twos, splat(-kLn2High), x));
  Floats series = splat(1.0F / 5040);  // Taylor's, within 1e-8 for |rest| <= ln(2) / 2
  WARPFUSE_UNROLL
  for (const float factorial : {720.0F, 120.0F, 24.0F, 6.0F, 2.0F, 1.0F, 1.0F}) {
    series = fused(series, rest, splat(1 / factorial));
  }
  return x < -87 ? Floats{} : series * Floats(Words(shifted) << 23);
}

}  // namespace
}  // namespace warpfuse::cpu
