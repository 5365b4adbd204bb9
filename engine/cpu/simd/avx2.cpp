// AVX2 with FMA and F16C: x86-64 processors from 2013 on.
#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/simd/prelude.h"

WARPFUSE_BEGIN_TARGET("avx2,fma,f16c")

namespace warpfuse::cpu {
namespace {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;

using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Shorts = Vector<int16_t, kLanes>;

Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

bool any(Ints mask) { return _mm256_testz_si256(__m256i(mask), __m256i(mask)) == 0; }

Floats from_halves(Shorts bits) { return _mm256_cvtph_ps(__m128i(bits)); }

Shorts to_halves(Floats values) {
  return Shorts(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

Shorts from_bytes(const int8_t* bytes) { return Shorts(_mm_cvtepi8_epi16(_mm_loadu_si64(bytes))); }

Ints from_shorts(Shorts bits) { return Ints(_mm256_cvtepu16_epi32(__m128i(bits))); }

Ints load_ints(const int8_t* bytes) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(bytes))); }
Ints load_ints(const uint8_t* bytes) { return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes))); }

Ints look_up(const uint8_t* table, Ints indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(indices)));
}

Ints dot_pairs(Ints sums, Ints codes, const int16_t* x) {
  const __m256i pair = _mm256_set1_epi32(word_at(x));
  sums += Ints(_mm256_madd_epi16(__m256i(codes), pair));
  asm("" : "+x"(sums));  // or GCC gathers the products before it adds them, and spills the tile
  return sums;
}

using Quads = void;  // its products of bytes saturate

}  // namespace
}  // namespace warpfuse::cpu

#include "cpu/simd/table.h"

WARPFUSE_END_TARGET

constinit const warpfuse::cpu::Kernels warpfuse::cpu::kAvx2Kernels = table_named("AVX2");

#endif
