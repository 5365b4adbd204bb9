// AVX-512 with VNNI: Intel from Cascade Lake on, and AMD from Zen 4 on.
#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/simd/prelude.h"

WARPFUSE_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

namespace warpfuse::cpu {
namespace {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;

using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Shorts = Vector<int16_t, kLanes>;

Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)) != 0; }

Floats from_halves(Shorts bits) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits)); }

Shorts to_halves(Floats values) {
  return Shorts(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
}

__m128i load_16(const void* bytes) { return _mm_loadu_si128(static_cast<const __m128i*>(bytes)); }

Shorts from_bytes(const int8_t* bytes) { return Shorts(_mm256_cvtepi8_epi16(load_16(bytes))); }

Ints from_shorts(Shorts bits) { return Ints(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits))); }

Ints load_ints(const int8_t* bytes) {
  return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load_16(bytes)));
}
Ints load_ints(const uint8_t* bytes) {
  return Ints(_mm512_maskz_cvtepu8_epi32(0xffff, load_16(bytes)));
}

Ints look_up(const uint8_t* table, Ints indices) {
  const __m512i entries = _mm512_maskz_broadcast_i32x4(0xffff, load_16(table));
  return Ints(_mm512_shuffle_epi8(entries, __m512i(indices)));
}

__m512i spread(const void* word) { return _mm512_set1_epi32(word_at(word)); }

Ints dot_pairs(Ints sums, Ints codes, const int16_t* x) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(codes), spread(x)));
}

struct Quads {
  static constexpr int kOffset = 0;

  static Ints dot(Ints sums, Ints codes, const uint32_t* x) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), spread(x)));
  }
};

}  // namespace
}  // namespace warpfuse::cpu

#include "cpu/simd/table.h"

WARPFUSE_END_TARGET

constinit const warpfuse::cpu::Kernels warpfuse::cpu::kAvx512Kernels = table_named("AVX-512");

#endif
