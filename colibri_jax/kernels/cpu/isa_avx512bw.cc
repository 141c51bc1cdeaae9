// AVX-512 without VNNI: Skylake servers.
#include "avx512.h"

namespace colibri {
namespace {

template <int Bits>
COLIBRI_INLINE I16 pair_products(U32 weights, U32 activations) {
  const __m512i w = (__m512i)weights, x = (__m512i)activations;
  if constexpr (Bits < 8) return (I16)_mm512_maddubs_epi16(w, x);
  return (I16)_mm512_maddubs_epi16(_mm512_abs_epi8(w), _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x));
}

COLIBRI_INLINE I32 widen_pairs(I16 pairs) { return (I32)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1)); }

}  // namespace
}  // namespace colibri

#include "pair_dot.h"
#include "loops.h"

const colibri::KernelSet colibri::kAvx512Bw = kernel_set();
