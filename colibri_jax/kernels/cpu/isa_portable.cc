// Any little-endian CPU: the compiler's generic 128-bit vectors, and no intrinsics.
constexpr int kLanes = 4;
#include "vectors.h"

namespace colibri {
namespace {

constexpr int kTileTokens = 2;
constexpr int kAttentionVectors = 2;
constexpr int kBlockRows = 4, kBlockVectors = 2;
constexpr int kDotVectors = 1;
constexpr bool kSignedBytes = true;

COLIBRI_INLINE F32 multiply_add(F32 a, F32 b, F32 sum) { return a * b + sum; }
COLIBRI_INLINE U32 widen(U16 value) { return __builtin_convertvector(value, U32); }
COLIBRI_INLINE I32 widen(I8 value) { return __builtin_convertvector(value, I32); }
COLIBRI_INLINE float sum_of_lanes(F32 value) { return (value[0] + value[2]) + (value[1] + value[3]); }

COLIBRI_INLINE float largest_lane(F32 value) {
  for (int lane = 1; lane < kLanes; ++lane) value = larger(value, splat(value[lane]));
  return value[0];
}

// Neither conversion passes through a float32 subnormal, which XLA's threads flush to zero.
COLIBRI_INLINE F32 from_half(U16 value) {
  const U32 bits = widen(value), size = bits & 0x7fff;
  const U32 normal = (size << 13) + (size >= 0x7c00 ? U32{} + (224 << 23) : U32{} + (112 << 23));
  const U32 subnormal = (U32)(to_float((I32)size) * 0x1p-24f);
  return (F32)((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// For magnitudes that float16 can hold.
COLIBRI_INLINE U16 to_half(F32 value) {
  const U32 size = (U32)magnitude(value);
  const U32 normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const U32 subnormal = (U32) __builtin_convertvector(rounded(smaller((F32)size, splat(1)) * 0x1p24f), I32);
  return __builtin_convertvector(((F32)size < 0x1p-14f ? subnormal : normal) | ((U32)value >> 16 & 0x8000), U16);
}

COLIBRI_INLINE void store_bytes(int8_t* to, I32 value) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<int8_t>(value[lane]);
}

// Sixteen loads, so not worth a copy for each word of each decoder.
__attribute__((noinline)) U32 pick_bytes(Bytes16 table, U32 codes) {
  U32 picked{};
  for (int shift = 0; shift < 32; shift += 8) {
    const U32 at = codes >> shift & 15;
    picked |= U32{table[at[0]], table[at[1]], table[at[2]], table[at[3]]} << shift;
  }
  return picked;
}

COLIBRI_INLINE I16 even_bytes(U32 words) { return (I16)(words << 8) >> 8; }
COLIBRI_INLINE I16 odd_bytes(U32 words) { return (I16)words >> 8; }

template <int Bits, int Words, int Tokens, typename WordAt>
COLIBRI_INLINE void dot(WordAt word_at, const QuantizedRun* runs, int first_word, I32 (*sums)[Tokens]) {
  U32 weights[kRun / 4];
  COLIBRI_UNROLL for (int word = first_word; word < first_word + Words; ++word) weights[word] = word_at(0, word);
  COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
    sums[0][t] = I32{};
    COLIBRI_UNROLL for (int word = first_word; word < first_word + Words; ++word) {
      const U32 x = U32{} + load<uint32_t>(runs[t].values + 4 * word), w = weights[word];
      const U32 pairs = (U32)(even_bytes(w) * even_bytes(x) + odd_bytes(w) * odd_bytes(x));
      sums[0][t] += ((I32)(pairs << 16) >> 16) + ((I32)pairs >> 16);
    }
  }
}

}  // namespace
}  // namespace colibri

#include "lane_look_up.h"
#include "loops.h"

const colibri::KernelSet colibri::kPortable = kernel_set();
