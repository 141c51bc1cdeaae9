// AVX2 with FMA and F16C: Haswell, Zen and later.
#include <immintrin.h>

constexpr int kLanes = 8;
#include "vectors.h"

namespace colibri {
namespace {

constexpr int kTileTokens = 6;
constexpr int kAttentionVectors = 2;
constexpr int kBlockRows = 6, kBlockVectors = 2;

COLIBRI_INLINE F32 multiply_add(F32 a, F32 b, F32 sum) { return _mm256_fmadd_ps(a, b, sum); }
COLIBRI_INLINE U32 widen(U16 value) { return (U32)_mm256_cvtepu16_epi32((__m128i)value); }
COLIBRI_INLINE I32 widen(I8 value) { return (I32)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)value)); }
COLIBRI_INLINE F32 from_half(U16 value) { return _mm256_cvtph_ps((__m128i)value); }
COLIBRI_INLINE U16 to_half(F32 value) { return (U16)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }

template <typename Join>
COLIBRI_INLINE float join_lanes(F32 value, Join join) {
  value = join(value, _mm256_permute2f128_ps(value, value, 1));
  value = join(value, _mm256_permute_ps(value, 0b01001110));
  return join(value, _mm256_permute_ps(value, 0b10110001))[0];
}

COLIBRI_INLINE float largest_lane(F32 value) {
  return join_lanes(value, [](F32 a, F32 b) { return larger(a, b); });
}

COLIBRI_INLINE float sum_of_lanes(F32 value) {
  return join_lanes(value, [](F32 a, F32 b) { return a + b; });
}

COLIBRI_INLINE void store_bytes(int8_t* to, I32 value) {
  const __m128i low = _mm256_castsi256_si128((__m256i)value), high = _mm256_extracti128_si256((__m256i)value, 1);
  const __m128i shorts = _mm_packs_epi32(low, high);
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

COLIBRI_INLINE U32 pick_bytes(Bytes16 table, U32 codes) {
  return (U32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)codes);
}

template <int Points>
COLIBRI_INLINE U32 look_up(const uint16_t* points, U32 pair) {
  const auto* words = reinterpret_cast<const int*>(points);
  const U32 low = (U32)_mm256_i32gather_epi32(words, (__m256i)(pair & 0xffff), 2);
  const U32 high = (U32)_mm256_i32gather_epi32(words, (__m256i)(pair >> 16), 2);
  return (low & 0xffff) | high << 16;
}

// Sums of neighbouring products, in 16 bits.
template <int Bits>
COLIBRI_INLINE I16 pair_products(U32 weights, U32 activations) {
  const __m256i w = (__m256i)weights, x = (__m256i)activations;
  if constexpr (Bits < 8) return (I16)_mm256_maddubs_epi16(w, x);
  return (I16)_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
}

COLIBRI_INLINE I32 widen_pairs(I16 pairs) { return (I32)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }

}  // namespace
}  // namespace colibri

#include "pair_dot.h"
#include "loops.h"

const colibri::KernelSet colibri::kAvx2 = kernel_set();
