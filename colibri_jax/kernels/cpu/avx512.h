// The primitives that the two AVX-512 sets share.
#pragma once

#include <immintrin.h>

constexpr int kLanes = 16;
#include "vectors.h"

namespace colibri {
namespace {

constexpr int kTileTokens = 8;
constexpr int kAttentionVectors = 4;
constexpr int kBlockRows = 6, kBlockVectors = 4;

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

// One permutation picks among 64 points, and each further bit of the index chooses between two such picks. That beats
// gathering for all but the largest grid.
template <int Points>
COLIBRI_INLINE U32 look_up(const uint16_t* points, U32 pair) {
  if constexpr (Points > 1024) {
    const U32 low = (U32)_mm512_i32gather_epi32((__m512i)(pair & 0xffff), points, 2);
    const U32 high = (U32)_mm512_i32gather_epi32((__m512i)(pair >> 16), points, 2);
    return (low & 0xffff) | high << 16;
  } else if constexpr (Points > 64) {
    const __mmask32 is_upper = _mm512_test_epi16_mask((__m512i)pair, _mm512_set1_epi16(Points / 2));
    const U32 lower = look_up<Points / 2>(points, pair), upper = look_up<Points / 2>(points + Points / 2, pair);
    return (U32)_mm512_mask_blend_epi16(is_upper, (__m512i)lower, (__m512i)upper);
  } else {
    return (U32)_mm512_permutex2var_epi16(load<__m512i>(points), (__m512i)pair, load<__m512i>(points + 32));
  }
}

}  // namespace
}  // namespace colibri
