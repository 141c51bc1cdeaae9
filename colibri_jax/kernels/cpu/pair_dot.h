// `dot` for x86 without VNNI, over the including file's `pair_products` and `widen_pairs`.
#pragma once

namespace colibri {
namespace {

constexpr bool kSignedBytes = true;  // A pair of products of unsigned 8-bit weights would overflow 16 bits.

template <int Bits, int Words, int Tokens>
COLIBRI_INLINE void dot(const U32* weights, const QuantizedRun* runs, int first_word, I32* sums) {
  constexpr int kFitting = Bits == 8 ? 1 : 128 >> Bits;  // How many pairs of products 16 bits can hold.
  constexpr int kStep = kFitting < Words ? kFitting : Words;
  COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
    sums[t] = I32{};
    COLIBRI_UNROLL for (int start = first_word; start < first_word + Words; start += kStep) {
      I16 pairs{};
      COLIBRI_UNROLL for (int word = start; word < start + kStep; ++word) {
        pairs += pair_products<Bits>(weights[word], U32{} + load<uint32_t>(runs[t].values + 4 * word));
      }
      sums[t] += widen_pairs(pairs);
    }
  }
}

}  // namespace
}  // namespace colibri
