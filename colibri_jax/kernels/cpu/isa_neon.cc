// NEON with the dot product of Armv8.2: Apple silicon, Graviton 2 and later.
#include <arm_neon.h>

constexpr int kLanes = 4;
#include "vectors.h"

namespace colibri {
namespace {

constexpr int kTileTokens = 4;
constexpr int kAttentionVectors = 4;
constexpr int kBlockRows = 6, kBlockVectors = 4;
constexpr int kDotVectors = 1;
constexpr bool kSignedBytes = true;

COLIBRI_INLINE F32 multiply_add(F32 a, F32 b, F32 sum) { return vfmaq_f32(sum, a, b); }
COLIBRI_INLINE U32 widen(U16 value) { return vmovl_u16(value); }
COLIBRI_INLINE F32 from_half(U16 value) { return vcvt_f32_f16(vreinterpret_f16_u16(value)); }
COLIBRI_INLINE U16 to_half(F32 value) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }
COLIBRI_INLINE float largest_lane(F32 value) { return vmaxvq_f32(value); }
COLIBRI_INLINE float sum_of_lanes(F32 value) { return vaddvq_f32(value); }

COLIBRI_INLINE I32 widen(I8 value) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32((int32_t)value)))));
}

COLIBRI_INLINE void store_bytes(int8_t* to, I32 value) {
  const int16x4_t shorts = vmovn_s32(value);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

COLIBRI_INLINE U32 pick_bytes(Bytes16 table, U32 codes) { return (U32)vqtbl1q_u8(table, (uint8x16_t)codes); }

template <int Bits, int Words, int Tokens, typename WordAt>
COLIBRI_INLINE void dot(WordAt word_at, const QuantizedRun* runs, int first_word, I32 (*sums)[Tokens]) {
  U32 weights[kRun / 4];
  COLIBRI_UNROLL for (int word = first_word; word < first_word + Words; ++word) weights[word] = word_at(0, word);
  COLIBRI_UNROLL for (int t = 0; t < Tokens; ++t) {
    int32x4_t sum = vdupq_n_s32(0);
    COLIBRI_UNROLL for (int word = first_word; word < first_word + Words; word += 4) {
      const int8x16_t activations = vld1q_s8(runs[t].values + 4 * word);
      sum = vdotq_laneq_s32(sum, (int8x16_t)weights[word], activations, 0);
      sum = vdotq_laneq_s32(sum, (int8x16_t)weights[word + 1], activations, 1);
      sum = vdotq_laneq_s32(sum, (int8x16_t)weights[word + 2], activations, 2);
      sum = vdotq_laneq_s32(sum, (int8x16_t)weights[word + 3], activations, 3);
    }
    sums[0][t] = sum;
  }
}

}  // namespace
}  // namespace colibri

#include "lane_look_up.h"
#include "loops.h"

const colibri::KernelSet colibri::kNeon = kernel_set();
