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

}  // namespace
}  // namespace colibri
