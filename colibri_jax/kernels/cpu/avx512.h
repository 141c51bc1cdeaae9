// The primitives that the two AVX-512 sets share.
#pragma once

#include <immintrin.h>

constexpr int kLanes = 16;
#include "vectors.h"

namespace colibri {
namespace {

constexpr int kTileTokens = 8;
constexpr int kAttentionVectors = 4;

COLIBRI_INLINE F32 multiply_add(F32 a, F32 b, F32 sum) { return _mm512_fmadd_ps(a, b, sum); }
COLIBRI_INLINE U32 widen(U16 value) { return (U32)_mm512_cvtepu16_epi32((__m256i)value); }
COLIBRI_INLINE I32 widen(I8 value) { return (I32)_mm512_cvtepi8_epi32((__m128i)value); }
COLIBRI_INLINE F32 from_half(U16 value) { return _mm512_cvtph_ps((__m256i)value); }
COLIBRI_INLINE U16 to_half(F32 value) { return (U16)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
COLIBRI_INLINE float largest_lane(F32 value) { return _mm512_reduce_max_ps(value); }
COLIBRI_INLINE float sum_of_lanes(F32 value) { return _mm512_reduce_add_ps(value); }
COLIBRI_INLINE void store_bytes(int8_t* to, I32 value) { store(to, _mm512_cvtepi32_epi8((__m512i)value)); }

COLIBRI_INLINE U32 pick_bytes(Bytes16 table, U32 codes) {
  return (U32)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)codes);
}

// One permutation picks among 64 points, and each further bit of the index chooses between two such picks.
template <int Points, int Count>
COLIBRI_INLINE void pick_points(const uint16_t* points, const U32 (&pairs)[Count], __m512i (&found)[Count]) {
  if constexpr (Points == 64) {
    const __m512i low = load<__m512i>(points), high = load<__m512i>(points + 32);
    COLIBRI_UNROLL for (int i = 0; i < Count; ++i) found[i] = _mm512_permutex2var_epi16(low, (__m512i)pairs[i], high);
  } else {
    __m512i upper[Count];
    pick_points<Points / 2>(points, pairs, found);
    pick_points<Points / 2>(points + Points / 2, pairs, upper);
    COLIBRI_UNROLL for (int i = 0; i < Count; ++i) {
      const __mmask32 is_upper = _mm512_test_epi16_mask((__m512i)pairs[i], _mm512_set1_epi16(Points / 2));
      found[i] = _mm512_mask_blend_epi16(is_upper, found[i], upper[i]);
    }
  }
}

template <int Points, int Count>
COLIBRI_INLINE void look_up(const uint16_t* points, U32 (&pairs)[Count]) {
  __m512i found[Count];
  pick_points<Points>(points, pairs, found);
  COLIBRI_UNROLL for (int i = 0; i < Count; ++i) pairs[i] = (U32)found[i];
}

}  // namespace
}  // namespace colibri
