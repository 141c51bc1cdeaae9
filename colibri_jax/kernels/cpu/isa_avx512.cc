// AVX-512 with VNNI: Ice Lake, Zen 4 and later.
#include <immintrin.h>

constexpr int kLanes = 16;
#include "vectors.h"

namespace colibri {
namespace {

constexpr int kTileTokens = 8;
constexpr int kAttentionVectors = 4;
constexpr bool kSignedBytes = false;

COLIBRI_INLINE F32 multiply_add(F32 a, F32 b, F32 sum) { return _mm512_fmadd_ps(a, b, sum); }
COLIBRI_INLINE U32 widen(U16 value) { return (U32)_mm512_cvtepu16_epi32((__m256i)value); }
COLIBRI_INLINE I32 widen(I8 value) { return (I32)_mm512_cvtepi8_epi32((__m128i)value); }
COLIBRI_INLINE F32 from_half(U16 value) { return _mm512_cvtph_ps((__m256i)value); }
COLIBRI_INLINE U16 to_half(F32 value) { return (U16)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
COLIBRI_INLINE float largest_lane(F32 value) { return _mm512_reduce_max_ps(value); }
COLIBRI_INLINE float sum_of_lanes(F32 value) { return _mm512_reduce_add_ps(value); }
COLIBRI_INLINE void store_bytes(int8_t* to, I32 value) { store(to, _mm512_cvtepi32_epi8((__m512i)value)); }

template <int Bits, int Words, int Tokens>
COLIBRI_INLINE void dot(const U32* weights, const QuantizedRun* runs, int first_word, I32* sums) {
  COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) sums[t] = I32{};
  COLIBRI_UNROLL for (int word = first_word; word < first_word + Words; ++word) {
    COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
      const __m512i activations = _mm512_set1_epi32(load<int32_t>(runs[t].values + 4 * word));
      sums[t] = (I32)_mm512_dpbusd_epi32((__m512i)sums[t], (__m512i)weights[word], activations);
    }
  }
}

}  // namespace
}  // namespace colibri

#include "loops.h"

const colibri::KernelSet colibri::kAvx512 = kernel_set();
