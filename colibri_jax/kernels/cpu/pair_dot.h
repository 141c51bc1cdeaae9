// `dot` for x86 without VNNI, over the including file's `pair_products` and `widen_pairs`.
#pragma once

namespace colibri {
namespace {

constexpr bool kSignedBytes = true;  // A pair of products of unsigned 8-bit weights would overflow 16 bits.

constexpr int kDotVectors = kPanelRows / kLanes;

// Compute `value` here. Left alone, the compiler finishes one sum before it starts the next, and the processor then
// finds too few independent instructions.
template <typename Vector>
COLIBRI_INLINE Vector in_order(Vector value) {
  asm volatile("" : "+v"(value));
  return value;
}

template <int Bits, int Words, int Tokens, typename WordAt>
COLIBRI_INLINE void dot(WordAt word_at, const QuantizedRun* runs, int first_word, I32 (*sums)[Tokens]) {
  constexpr int kFitting = Bits == 8 ? 1 : 128 >> Bits;  // How many pairs of products 16 bits can hold.
  constexpr int kStep = kFitting < Words ? kFitting : Words;
  COLIBRI_UNROLL for (int start = 0; start < Words; start += kStep) {
    I16 pairs[kDotVectors][Tokens];
    COLIBRI_UNROLL for (int i = 0; i < kStep; ++i) {
      const int word = first_word + start + i;
      U32 weights[kDotVectors];
      COLIBRI_UNROLL for (int v = 0; v < kDotVectors; ++v) weights[v] = in_order(word_at(v, word));
      COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
        const U32 activations = U32{} + load<uint32_t>(runs[t].values + 4 * word);
        COLIBRI_UNROLL for (int v = 0; v < kDotVectors; ++v) {
          const I16 products = pair_products<Bits>(weights[v], activations);
          pairs[v][t] = in_order(i ? pairs[v][t] + products : products);
          if (i + 1 < kStep) continue;
          sums[v][t] = start ? sums[v][t] + widen_pairs(pairs[v][t]) : widen_pairs(pairs[v][t]);
          if (start + kStep < Words) sums[v][t] = in_order(sums[v][t]);
        }
      }
    }
  }
}

}  // namespace
}  // namespace colibri
