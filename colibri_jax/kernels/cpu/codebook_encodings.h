// The encodings whose weights are 4-bit codes for the levels of a codebook. Some store the codes themselves, and the
// others store, for every four or eight weights, the index of a point in a grid, and signs.
#pragma once

namespace colibri {
namespace {

// `Bits` is what a level takes once it has been raised, by half that range, to be unsigned.
template <int Type, int Weights, int Bits, int Scales = 1, int Points = 0>
struct Coded : Integers<Type, Weights, Bits, Scales, Points ? 1 : 2> {
  static constexpr int kCodebookBytes = sizeof Codebook::levels + Points * sizeof(uint16_t);
  static constexpr uint8_t kRaise = Coded::kOffset ? 1 << (Bits - 1) : 0;

  // The weights for the low or the high nibble of each byte.
  static COLIBRI_INLINE U32 levels(Group group, U32 codes, int nibble) {
    return pick_bytes(load<Bytes16>(group.codebook->levels) + uint8_t{kRaise}, bits_of(codes, 4 * nibble, 4));
  }

  static COLIBRI_INLINE void set_scale(Decoded& run, int part, F32 scale) {
    run.scalings[part] = centred(scale, kRaise);
  }

  // Sixteen bytes from `offset` on, whose low nibbles are the first half of the run.
  static COLIBRI_INLINE void decode_nibbles(Group group, int offset, F32 scale, Decoded& run) {
    COLIBRI_UNROLL for (int i = 0; i < 8; ++i) run.words[i] = levels(group, group.word(offset + i % 4 * 4), i / 4);
    set_scale(run, 0, scale);
  }
};

struct IQ4_NL : Coded<20, 32, 8> {
  static constexpr Field kFields[2] = {{1, 2}, {4, 4}};

  static COLIBRI_INLINE void decode(Group group, int, Decoded& run) { decode_nibbles(group, 2, group.half(0), run); }
};

struct IQ4_XS : Coded<23, 256, 8> {
  static constexpr Field kFields[2] = {{2, 2}, {33, 4}};

  static COLIBRI_INLINE void decode(Group group, int index, Decoded& run) {
    const U32 scale = group.bits(4, 4 * index, 4) | (widen(group.halfword(2)) >> 2 * index & 3) << 4;
    decode_nibbles(group, 8 + 16 * index, group.half(0) * to_float((I32)scale - 32), run);
  }
};

struct MXFP4 : Coded<39, 32, 5> {
  static constexpr Field kFields[2] = {{1, 1}, {4, 4}};

  static COLIBRI_INLINE void decode(Group group, int, Decoded& run) {
    const U32 exponent = (U32)widen(group.byte(0)) << 24 >> 1;
    decode_nibbles(group, 1, as_floats(exponent) * 0.5f, run);  // The levels are doubled, to be whole numbers.
  }
};

// Blocks of 64 weights: a float8 scale for each sixteen, and then eight bytes of codes for each sixteen.
template <int Type, int Weights>
struct Fp4Blocks : Coded<Type, Weights, 5, 2> {
  // Run `index` of the blocks from `offset` on.
  static COLIBRI_INLINE void decode_blocks(Group group, int offset, int index, F32 factor, Decoded& run) {
    const int block = offset + index / 2 * 36;
    COLIBRI_UNROLL for (int part = 0; part < 2; ++part) {
      const int sixteen = index % 2 * 2 + part;
      COLIBRI_UNROLL for (int i = 0; i < 4; ++i) {
        run.words[4 * part + i] = Fp4Blocks::levels(group, group.word(block + 4 + 8 * sixteen + i % 2 * 4), i / 2);
      }
      Fp4Blocks::set_scale(run, part, factor * half_scale(group.bits(block, 8 * sixteen, 8)));
    }
  }

  // Half, since the levels are doubled. As in ggml, the sign is ignored and 127 is zero. See `e4m3_over_256`.
  static COLIBRI_INLINE F32 half_scale(U32 byte) {
    const U32 unless_127 = (U32)(-(I32)(byte ^ 127) >> 31);
    return from_half(narrow((byte & 127 & unless_127) << 7)) * 128;
  }
};

struct NVFP4 : Fp4Blocks<40, 64> {
  static constexpr Field kFields[2] = {{9, 4}, {0, 0}};

  static COLIBRI_INLINE void decode(Group group, int index, Decoded& run) {
    decode_blocks(group, 0, index, F32{} + 1, run);
  }
};

// The same blocks behind a float32 factor.
template <int Type, int Weights>
struct ScaledFp4Blocks : Fp4Blocks<Type, Weights> {
  static constexpr Field kFields[2] = {{1 + Weights / 64 * 9, 4}, {0, 0}};

  static COLIBRI_INLINE void decode(Group group, int index, Decoded& run) {
    ScaledFp4Blocks::decode_blocks(group, 4, index, as_floats(group.word(0)), run);
  }
};

using NVFP4_64 = ScaledFp4Blocks<1001, 64>;
using NVFP4_256 = ScaledFp4Blocks<1002, 256>;

// An octet is the codes of eight weights in one lane: the first four in the low nibbles, and the rest in the high ones.
// A grid gives the low three bits of each code, and the fourth is its sign.
constexpr uint32_t kSignBits = 0x88888888u;

// An octet's first seven signs, from the bits at `shift`. The product's four copies of them do not overlap.
COLIBRI_INLINE U32 seven_signs(U32 bits, int shift) { return times(bits >> shift & 127, 0x01020408u) & kSignBits; }

COLIBRI_INLINE U32 eight_signs(U32 bits, int shift) {
  return seven_signs(bits, shift) | (bits << (24 - shift) & 0x80000000u);
}

// The eighth sign makes the count of minuses even. The product adds up the others in its top bit.
COLIBRI_INLINE U32 even_signs(U32 bits, int shift) {
  const U32 seven = seven_signs(bits, shift);
  return seven | (times(seven, 0x11111111u) & 0x80000000u);
}

COLIBRI_INLINE U32 equal_signs(U32 bits, int shift) { return (U32)((I32)(bits << (31 - shift)) >> 31) & kSignBits; }

COLIBRI_INLINE U32 blend(uint32_t mask, U32 set, U32 clear) { return (set & mask) | (clear & ~mask); }
COLIBRI_INLINE U32 low_halves(U32 first, U32 second) { return blend(0xffff, first, second << 16); }
COLIBRI_INLINE U32 high_halves(U32 first, U32 second) { return blend(0xffff, first >> 16, second); }

// Two indices in each lane, made of bytes `which` and `which + 2` of `low`. Their further `Bits` bits come from `high`,
// which has that many for each index, `Stride` apart.
template <int Bits = 0, int Stride = Bits>
COLIBRI_INLINE U32 index_pair(U32 low, int which, U32 high = U32{}) {
  const U32 both = high << 8 | high << (24 - 2 * Stride);
  return (low >> 8 * which & 0x00ff00ffu) | (both >> Stride * which & 0x01000100u * ((1 << Bits) - 1));
}

template <int Type, int Bits, int Scales, int Points>
struct Grid : Coded<Type, 256, Bits, Scales, Points> {
  static COLIBRI_INLINE U32 points(Group group, U32 pair) { return look_up<Points>(group.codebook->points, pair); }

  static COLIBRI_INLINE void set_octet(Group group, Decoded& run, int octet, U32 codes) {
    COLIBRI_UNROLL for (int i = 0; i < 2; ++i) run.words[2 * octet + i] = Grid::levels(group, codes, i);
  }

  // Points of eight weights. The two indices of a pair are for octets that lie `Apart`.
  template <int Apart = 2, typename Signs>
  static COLIBRI_INLINE void decode_eights(Group group, U32 first, U32 second, Decoded& run, Signs signs) {
    const U32 pairs[2] = {points(group, first), points(group, second)};
    COLIBRI_UNROLL for (int i = 0; i < 4; ++i) {
      const U32 pair = pairs[i / 2], codes = i % 2 ? high_halves(pair, pair >> 2) : low_halves(pair, pair >> 2);
      const int octet = Apart == 1 ? i : i / 2 + i % 2 * 2;
      set_octet(group, run, octet, (codes & 0x33333333u) | signs(octet));
    }
  }

  // Points of four weights, whose indices are eight bytes from `offset` on, each with `HighBits` more in `high`.
  template <int HighBits, typename Signs>
  static COLIBRI_INLINE void decode_fours(Group group, int offset, U32 high, Decoded& run, Signs signs) {
    U32 pairs[4];
    COLIBRI_UNROLL for (int i = 0; i < 4; ++i) {
      pairs[i] = points(group, index_pair<HighBits>(group.word(offset + i / 2 * 4), i % 2, high >> i / 2 * 4));
    }
    COLIBRI_UNROLL for (int octet = 0; octet < 4; ++octet) {
      const U32 first = pairs[octet & 2], second = pairs[octet | 1];
      const U32 front = blend(0x0f0f0f0f, first, second << 4), back = blend(0x0f0f0f0f, first >> 4, second);
      set_octet(group, run, octet, (octet % 2 ? high_halves(front, back) : low_halves(front, back)) | signs(octet));
    }
  }

  static COLIBRI_INLINE void set_odd_scale(Decoded& run, int part, F32 factor, U32 step) {
    Grid::set_scale(run, part, factor * to_float((I32)(step + step + 1)));
  }
};

#define COLIBRI_SIGNS(expression) [&](int octet) COLIBRI_INLINE_LAMBDA { return expression; }

struct IQ3_XXS : Grid<18, 7, 1, 256> {
  static constexpr Field kFields[2] = {{1, 2}, {24, 4}};

  static COLIBRI_INLINE void decode(Group group, int index, Decoded& run) {
    const U32 rest = group.word(66 + 4 * index);
    decode_fours<0>(group, 2 + 8 * index, U32{}, run, COLIBRI_SIGNS(even_signs(rest, 7 * octet)));
    set_odd_scale(run, 0, group.half(0) * 0.25f, rest >> 28);
  }
};

struct IQ3_S : Grid<21, 5, 1, 512> {
  static constexpr Field kFields[2] = {{1, 2}, {27, 4}};

  static COLIBRI_INLINE void decode(Group group, int index, Decoded& run) {
    const U32 high = group.bits(66, 8 * index, 8), signs = group.word(74 + 4 * index);
    decode_fours<1>(group, 2 + 8 * index, high, run, COLIBRI_SIGNS(eight_signs(signs, 8 * octet)));
    set_odd_scale(run, 0, group.half(0), group.bits(106, 4 * index, 4));
  }
};

struct IQ2_XXS : Grid<16, 7, 1, 256> {
  static constexpr Field kFields[2] = {{1, 2}, {16, 4}};

  static COLIBRI_INLINE void decode(Group group, int index, Decoded& run) {
    const U32 low = group.word(2 + 8 * index), rest = group.word(6 + 8 * index);
    decode_eights(group, index_pair(low, 0), index_pair(low, 1), run, COLIBRI_SIGNS(even_signs(rest, 7 * octet)));
    set_odd_scale(run, 0, group.half(0) * 0.125f, rest >> 28);
  }
};

struct IQ2_XS : Grid<17, 7, 2, 512> {
  static constexpr Field kFields[2] = {{1, 2}, {18, 4}};

  static COLIBRI_INLINE void decode(Group group, int index, Decoded& run) {
    const U32 words[2] = {group.word(2 + 8 * index), group.word(6 + 8 * index)};
    decode_eights<1>(group, words[0] & 0x01ff01ffu, words[1] & 0x01ff01ffu, run,
                     COLIBRI_SIGNS(even_signs(words[octet / 2], 9 + octet % 2 * 16)));
    const U32 steps = group.bits(66, 8 * index, 8);
    set_odd_scale(run, 0, group.half(0) * 0.125f, steps & 15);
    set_odd_scale(run, 1, group.half(0) * 0.125f, steps >> 4);
  }
};

struct IQ2_S : Grid<22, 7, 2, 1024> {
  static constexpr Field kFields[2] = {{1, 2}, {20, 4}};

  static COLIBRI_INLINE void decode(Group group, int index, Decoded& run) {
    const U32 low = group.word(2 + 4 * index), signs = group.word(34 + 4 * index), high = group.bits(66, 8 * index, 8);
    decode_eights(group, index_pair<2>(low, 0, high), index_pair<2>(low, 1, high), run,
                  COLIBRI_SIGNS(eight_signs(signs, 8 * octet)));
    const U32 steps = group.bits(74, 8 * index, 8);
    set_odd_scale(run, 0, group.half(0) * 0.125f, steps & 15);
    set_odd_scale(run, 1, group.half(0) * 0.125f, steps >> 4);
  }
};

// In IQ1 the sign is that of an eighth which is added to -1, 0 or 1, and the levels are in eighths.
struct IQ1_S : Grid<19, 5, 1, 2048> {
  static constexpr Field kFields[2] = {{1, 2}, {12, 4}};

  static COLIBRI_INLINE void decode(Group group, int index, Decoded& run) {
    const U32 low = group.word(2 + 4 * index), high = group.bits(34, 16 * index, 16);
    decode_eights(group, index_pair<3>(low, 0, high), index_pair<3>(low, 1, high), run,
                  COLIBRI_SIGNS(equal_signs(high, 15)));
    set_odd_scale(run, 0, group.half(0) * 0.125f, high >> 12 & 7);
  }
};

struct IQ1_M : Grid<29, 5, 2, 2048> {
  static constexpr Field kFields[2] = {{14, 4}, {0, 0}};

  // The float16 factor lies in the top nibbles of the last four halfwords.
  static COLIBRI_INLINE F32 factor(Group group) {
    const U32 nibbles = (group.word(48) >> 12 & 0x000f000fu) | (group.word(52) >> 4 & 0x0f000f00u);
    return from_half(narrow(nibbles | nibbles >> 12));
  }

  static COLIBRI_INLINE void decode(Group group, int index, Decoded& run) {
    const U32 low = group.word(4 * index), high = group.bits(32, 16 * index, 16);
    decode_eights(group, index_pair<3, 4>(low, 0, high), index_pair<3, 4>(low, 1, high), run,
                  COLIBRI_SIGNS(equal_signs(high, 4 * octet + 3)));
    const U32 steps = group.bits(48, index / 2 * 16 + index % 2 * 6, 6);
    set_odd_scale(run, 0, factor(group) * 0.125f, steps & 7);
    set_odd_scale(run, 1, factor(group) * 0.125f, steps >> 3);
  }
};

#undef COLIBRI_SIGNS

}  // namespace
}  // namespace colibri
