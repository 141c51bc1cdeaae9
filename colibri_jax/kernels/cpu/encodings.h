// How each encoding's panels turn into vectors with one row in each lane.
//
// The GPU's kernels include this too. There a vector is one number, so a cast between its types would change its bits.
#pragma once

namespace colibri {
namespace {

// Each weight of a run is `scale * byte - offset`. An encoding has one of these for the run or one for each half.
struct Scaling {
  F32 scale, offset;

  // Copied vector by vector. GCC copies a whole struct in 16-byte pieces, which stalls the loads that follow.
  Scaling() = default;
  COLIBRI_INLINE Scaling(F32 scale, F32 offset) : scale(scale), offset(offset) {}
  COLIBRI_INLINE Scaling(const Scaling& other) : scale(other.scale), offset(other.offset) {}
  COLIBRI_INLINE void operator=(const Scaling& other) { scale = other.scale, offset = other.offset; }
};

COLIBRI_INLINE Scaling centred(F32 scale, float zero) { return {scale, scale * zero}; }

struct Decoded {
  U32 words[kRun / 4];
  Scaling scalings[2];
};

// In each byte of `words`, the `bits` bits from `shift` on.
COLIBRI_INLINE U32 bits_of(U32 words, int shift, int bits) { return words >> shift & 0x01010101u * ((1 << bits) - 1); }

// One multiplication. The compiler makes four or five shifts and additions of it, if it can see the factor.
COLIBRI_INLINE U32 times(U32 words, uint32_t factor) {
  asm("" : "+r"(factor));
  return words * factor;
}

// The same bits, moved to start at bit 4.
COLIBRI_INLINE U32 high_bits_of(U32 words, int shift, int bits) {
  return (shift < 4 ? words << (4 - shift) : words >> (shift - 4)) & 0x10101010u * ((1 << bits) - 1);
}

// An encoding gives `word(group, index, i)` and `scaling(group, index, part)` for run `index` of a group. One with a
// codebook gives `decode(group, index, run)` instead, since its words share their work.
//
// The decoder is compiled into the loops for up to `DirectTokens` tokens. Larger tiles take unpacked panels, whose
// loops many encodings share, which keeps the library small and quick to build.
template <int Type, int Weights, int Bits, int Scales = 1, int DirectTokens = kTileTokens>
struct Integers {
  static constexpr int kType = Type, kWeights = Weights, kBits = Bits, kScales = Scales;
  static constexpr int kDirectTokens = DirectTokens, kCodebookBytes = 0;
  static constexpr bool kIsFloat = false;
  static constexpr bool kOffset = Bits < 8 || !kSignedBytes;
};

struct Q8_0 : Integers<8, 32, 8> {
  static constexpr Field kFields[2] = {{1, 2}, {8, 4}};

  static COLIBRI_INLINE U32 word(Group group, size_t, int i) {
    return group.word(2 + 4 * i) ^ (kOffset ? 0x80808080u : 0);
  }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t, int) { return centred(group.half(0), 128); }
};

// Sixteen bytes from `offset` on, whose low nibbles are the first half of the run.
COLIBRI_INLINE U32 nibble_word(Group group, int offset, int i) {
  return bits_of(group.word(offset + i % 4 * 4), i / 4 * 4, 4);
}

// A word with the fifth bit of each weight, and then the nibbles.
COLIBRI_INLINE U32 five_bit_word(Group group, int offset, int i) {
  const U32 fifth = times(group.bits(offset, 4 * i, 4), 0x02040810u) & 0x10101010u;  // Bit n goes to bit 4 of byte n.
  return nibble_word(group, offset + 4, i) | fifth;
}

struct Q4_0 : Integers<2, 32, 4> {
  static constexpr Field kFields[2] = {{1, 2}, {4, 4}};

  static COLIBRI_INLINE U32 word(Group group, size_t, int i) { return nibble_word(group, 2, i); }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t, int) { return centred(group.half(0), 8); }
};

struct Q5_0 : Integers<6, 32, 5> {
  static constexpr Field kFields[2] = {{1, 2}, {5, 4}};

  static COLIBRI_INLINE U32 word(Group group, size_t, int i) { return five_bit_word(group, 2, i); }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t, int) { return centred(group.half(0), 16); }
};

struct Q4_1 : Integers<3, 32, 4, 1, 2> {
  static constexpr Field kFields[2] = {{2, 2}, {4, 4}};

  static COLIBRI_INLINE U32 word(Group group, size_t, int i) { return nibble_word(group, 4, i); }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t, int) { return {group.half(0), -group.half(2)}; }
};

struct Q5_1 : Integers<7, 32, 5, 1, 2> {
  static constexpr Field kFields[2] = {{2, 2}, {5, 4}};

  static COLIBRI_INLINE U32 word(Group group, size_t, int i) { return five_bit_word(group, 4, i); }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t, int) { return {group.half(0), -group.half(2)}; }
};

struct Q2_K : Integers<10, 256, 2, 2, 2> {
  static constexpr Field kFields[2] = {{20, 4}, {2, 2}};

  static COLIBRI_INLINE U32 word(Group group, size_t index, int i) {
    return bits_of(group.word(16 + index / 4 * 32 + 4 * i), index % 4 * 2, 2);
  }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t index, int part) {
    const int first = 16 * index + 8 * part;
    return {group.half(80) * to_float((I32)group.bits(0, first, 4)),
            group.half(82) * to_float((I32)group.bits(0, first + 4, 4))};
  }
};

struct Q3_K : Integers<11, 256, 3, 2, 2> {
  static constexpr Field kFields[2] = {{27, 4}, {1, 2}};

  static COLIBRI_INLINE U32 word(Group group, size_t index, int i) {
    const U32 low = bits_of(group.word(32 + index / 4 * 32 + 4 * i), index % 4 * 2, 2);
    return low | bits_of(group.word(4 * i), index, 1) << 2;
  }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t index, int part) {
    const U32 low = bits_of(group.word(96 + index / 2 % 2 * 4), index / 4 * 4, 4);
    const U32 four = low | bits_of(group.word(104), index / 2 * 2, 2) << 4;
    const int shift = index % 2 * 16 + part * 8;
    return centred(group.half(108) * to_float((I32)(four >> shift & 63) - 32), 4);
  }
};

// Q4_K's and Q5_K's 6-bit scale (0) or minimum (1) of run `index`, times its factor.
COLIBRI_INLINE F32 six_bit_step(Group group, int index, int which) {
  const U32 own = group.word(4 + 4 * which);
  const U32 four = index < 4 ? bits_of(own, 0, 6) : bits_of(group.word(12), 4 * which, 4) | high_bits_of(own, 6, 2);
  return group.half(2 * which) * to_float((I32)(four >> index % 4 * 8 & 255));
}

struct Q4_K : Integers<12, 256, 4> {
  static constexpr Field kFields[2] = {{2, 2}, {35, 4}};

  static COLIBRI_INLINE U32 word(Group group, size_t index, int i) {
    return bits_of(group.word(16 + index / 2 * 32 + 4 * i), index % 2 * 4, 4);
  }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t index, int) {
    return {six_bit_step(group, index, 0), six_bit_step(group, index, 1)};
  }
};

struct Q5_K : Integers<13, 256, 5> {
  static constexpr Field kFields[2] = {{2, 2}, {43, 4}};

  static COLIBRI_INLINE U32 word(Group group, size_t index, int i) {
    const U32 low = bits_of(group.word(48 + index / 2 * 32 + 4 * i), index % 2 * 4, 4);
    return low | high_bits_of(group.word(16 + 4 * i), index, 1);
  }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t index, int) {
    return {six_bit_step(group, index, 0), six_bit_step(group, index, 1)};
  }
};

struct Q6_K : Integers<14, 256, 6, 2> {
  static constexpr Field kFields[2] = {{52, 4}, {1, 2}};

  static COLIBRI_INLINE U32 word(Group group, size_t index, int i) {
    const size_t half = index / 4, quarter = index % 4;
    const U32 low = bits_of(group.word(64 * half + quarter % 2 * 32 + 4 * i), quarter / 2 * 4, 4);
    return low | high_bits_of(group.word(128 + 32 * half + 4 * i), 2 * quarter, 2);
  }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t index, int part) {
    const int byte = 2 * index + part;
    const I32 step = (I32)(group.word(192 + byte / 4 * 4) << (24 - byte % 4 * 8)) >> 24;
    return centred(group.half(208) * to_float(step), 32);
  }
};

struct Q1_0 : Integers<41, 128, 1, 1, 2> {
  static constexpr Field kFields[2] = {{1, 2}, {4, 4}};

  static COLIBRI_INLINE U32 word(Group group, size_t index, int i) {
    return times(group.bits(2 + 4 * index, 4 * i, 4), 0x00204081u) & 0x01010101u;  // Bit n goes to byte n.
  }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t, int) { return {group.half(0) * 2, group.half(0)}; }
};

struct Q2_0 : Integers<42, 64, 2, 1, 2> {
  static constexpr Field kFields[2] = {{1, 2}, {4, 4}};

  static COLIBRI_INLINE U32 word(Group group, size_t index, int i) {
    const U32 four = group.bits(2 + 8 * index, 8 * i, 8), twice = four | four << 12;
    return (twice | twice << 6) & 0x03030303u;  // Bits 2n and 2n + 1 go to byte n.
  }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t, int) { return centred(group.half(0), 1); }
};

// Each byte is a fraction of 256. This gives its base-3 digit at `place`, from 0 to 4, after the point.
COLIBRI_INLINE U32 ternary_digits(U32 fractions, int place) {
  constexpr uint32_t kEvenBytes = 0x00ff00ffu;
  constexpr uint64_t kPowersOfThree = 0x511b090301;  // One in each byte.
  const uint32_t power = kPowersOfThree >> 8 * place & 255;
  const U32 even = times(fractions & kEvenBytes, power) & kEvenBytes;
  const U32 odd = times(fractions >> 8 & kEvenBytes, power) & kEvenBytes;
  return (even * 3 >> 8 & kEvenBytes) | (odd * 3 & ~kEvenBytes);
}

// Five digits in each of 32 bytes, five in each of 16, and four in each of 4. Each stretch goes place by place.
struct TQ1_0 : Integers<34, 256, 2, 1, 1> {
  static constexpr Field kFields[2] = {{13, 4}, {1, 2}};

  static COLIBRI_INLINE U32 word(Group group, size_t index, int i) {
    if (index < 5) return ternary_digits(group.word(4 * i), index);
    const int place = 2 * (index - 5) + i / 4;
    return place < 5 ? ternary_digits(group.word(32 + i % 4 * 4), place) : ternary_digits(group.word(48), i % 4);
  }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t, int) { return centred(group.half(52), 1); }
};

struct TQ2_0 : Integers<35, 256, 2, 1, 2> {
  static constexpr Field kFields[2] = {{16, 4}, {1, 2}};

  static COLIBRI_INLINE U32 word(Group group, size_t index, int i) {
    return bits_of(group.word(index / 4 * 32 + 4 * i), index % 4 * 2, 2);
  }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t, int) { return centred(group.half(64), 1); }
};

// Runs that were decoded once, for many tokens: their words, then a scale and an offset for each part.
template <int Bits, int Scales>
struct Unpacked : Integers<-1, kRun, Bits, Scales> {
  static constexpr Field kFields[2] = {{kRun / 4, 4}, {2 * Scales, 4}};

  static COLIBRI_INLINE U32 word(Group group, size_t, int i) { return group.word(4 * i); }

  static COLIBRI_INLINE Scaling scaling(Group group, size_t, int part) {
    return {as_floats(group.word(kRun + 8 * part)), as_floats(group.word(kRun + 8 * part + 4))};
  }

  static COLIBRI_INLINE void encode(const Decoded& run, uint8_t* group, int first_row) {
    const auto at = [&](int offset) { return group + offset * kPanelRows + first_row * 4; };
    COLIBRI_UNROLL for (int i = 0; i < kRun / 4; ++i) store(at(4 * i), run.words[i]);
    COLIBRI_UNROLL for (int part = 0; part < Scales; ++part) {
      store(at(kRun + 8 * part), run.scalings[part].scale);
      store(at(kRun + 8 * part + 4), run.scalings[part].offset);
    }
  }
};

template <typename E>
COLIBRI_INLINE void decode_run(Group group, size_t index, Decoded& run) {
  if constexpr (E::kCodebookBytes > 0) {
    E::decode(group, index, run);
  } else {
    COLIBRI_UNROLL for (int i = 0; i < kRun / 4; ++i) run.words[i] = E::word(group, index, i);
    COLIBRI_UNROLL for (int part = 0; part < E::kScales; ++part) run.scalings[part] = E::scaling(group, index, part);
  }
}

// The weight that one byte of a decoded run stands for.
template <typename E>
COLIBRI_INLINE float weight_of(uint8_t byte, float scale, float offset) {
  if constexpr (E::kCodebookBytes > 0) {
    return scale * static_cast<int8_t>(byte - E::kRaise);  // One rounding, even if the scale fills a float32.
  } else {
    return E::kOffset ? scale * byte - offset : scale * static_cast<int8_t>(byte);
  }
}

template <int Type, int Bytes>
struct Floats {
  static constexpr int kType = Type, kWeights = 1, kDirectTokens = kTileTokens, kCodebookBytes = 0;
  static constexpr bool kIsFloat = true;
  static constexpr Field kFields[2] = {{1, Bytes}, {0, 0}};
};

struct Float32 : Floats<0, 4> {
  static COLIBRI_INLINE F32 decode(Group group) { return as_floats(group.word(0)); }
};

struct Float16 : Floats<1, 2> {
  static COLIBRI_INLINE F32 decode(Group group) { return group.half(0); }
};

struct BFloat16 : Floats<30, 2> {
  static COLIBRI_INLINE F32 decode(Group group) { return as_floats(widen(group.halfword(0)) << 16); }
};

// From a float8 in bits 7 to 14, with its sign in bit 15 too. Read as a float16 whose exponent lacks its top bit, e4m3
// is 256 times too small, subnormals included.
COLIBRI_INLINE F32 e4m3_over_256(U16 bits) {
  return from_half(bits ^ ((bits + 0x80) & 0x4000));  // Clears bit 14, except in a NaN, whose seven ones carry into it.
}

struct F8_E4M3 : Floats<43, 1> {
  static COLIBRI_INLINE F32 decode(Group group) { return e4m3_over_256(narrow((U32)widen(group.byte(0)) << 7)) * 256; }
};

struct Float8 : Floats<1000, 1> {
  static constexpr int kWeights = 128;
  static constexpr Field kFields[2] = {{1, 4}, {64, 2}};

  static COLIBRI_INLINE F32 decode(Group group, int pair, int which) {
    const U16 both = group.halfword(4 + 2 * pair);
    return e4m3_over_256((U16)((S16)(which ? both & 0xff00 : both << 8) >> 1)) * (as_floats(group.word(0)) * 256);
  }
};

}  // namespace
}  // namespace colibri
