// AVX-512 with VNNI: Ice Lake, Zen 4 and later.
#include "avx512.h"

namespace colibri {
namespace {

constexpr int kDotVectors = 1;
constexpr bool kSignedBytes = false;

template <int Bits, int Words, int Tokens, typename WordAt>
COLIBRI_INLINE void dot(WordAt word_at, const QuantizedRun* runs, int first_word, I32 (*sums)[Tokens]) {
  COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) sums[0][t] = I32{};
  COLIBRI_UNROLL for (int word = first_word; word < first_word + Words; ++word) {
    const U32 weights = word_at(0, word);
    COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
      const __m512i activations = _mm512_set1_epi32(load<int32_t>(runs[t].values + 4 * word));
      sums[0][t] = (I32)_mm512_dpbusd_epi32((__m512i)sums[0][t], (__m512i)weights, activations);
    }
  }
}

}  // namespace
}  // namespace colibri

#include "loops.h"

const colibri::KernelSet colibri::kAvx512 = kernel_set();
