// One row's weights, as ../../cpu/encodings.h decodes them. programs.py gives the constants.

const uint F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12;
const uint Q5_K = 13, Q6_K = 14, IQ4_NL = 20, IQ4_XS = 23, BF16 = 30, MXFP4 = 39;

layout(constant_id = 6) const uint ENCODING = Q8_0;
layout(constant_id = 7) const uint GROUP_WEIGHTS = 32;
layout(constant_id = 8) const uint GROUP_BYTES = 34;
layout(constant_id = 9) const bool IN_PANELS = true;
layout(constant_id = 10) const bool HAS_OFFSET = true;  // Otherwise a weight's byte is signed.
// A codebook's sixteen levels, raised where there is an offset.
layout(constant_id = 11) const uint LEVELS_0 = 0;
layout(constant_id = 12) const uint LEVELS_1 = 0;
layout(constant_id = 13) const uint LEVELS_2 = 0;
layout(constant_id = 14) const uint LEVELS_3 = 0;

const uint PANEL_ROWS = 16, EACH_BYTE = 0x01010101u;
const uint PARTS = ENCODING == Q2_K || ENCODING == Q3_K || ENCODING == Q6_K ? 2 : 1;  // Of a run, each with a scale.

Words weights;
uint group_start, row_in_panel;

void find_group(uint matrix_start, uint row, uint group) {
  const uint row_bytes = COLUMNS / GROUP_WEIGHTS * GROUP_BYTES;
  row_in_panel = IN_PANELS ? row % PANEL_ROWS : 0;
  group_start = matrix_start + (row - row_in_panel) * row_bytes + group * GROUP_BYTES * (IN_PANELS ? PANEL_ROWS : 1);
}

// The unit of `size` bytes that a group in GGUF's layout has at `offset`. Only in panels is it sure to be aligned.
uint unit_at(uint offset, uint size) {
  const uint byte = group_start + (IN_PANELS ? offset * PANEL_ROWS + row_in_panel * size : offset);
  const uint shift = IN_PANELS && size == 4 ? 0 : byte % 4 * 8;
  uint bits = weights.at[byte / 4] >> shift;
  if (!IN_PANELS) bits |= weights.at[(byte + size - 1) / 4] << 1 << (31 - shift);
  return size == 4 ? bits : bits & ((1 << 8 * size) - 1);
}

uint word_at(uint offset) { return unit_at(offset, 4); }
float half_at(uint offset) { return from_half(unit_at(offset, 2)); }
uint bits_at(uint offset, uint first, uint count) { return word_at(offset + first / 32 * 4) >> first % 32 & ((1 << count) - 1); }
uint in_each_byte(uint word, uint shift, uint count) { return word >> shift & EACH_BYTE * ((1 << count) - 1); }
uint nibbles(uint offset, uint i) { return in_each_byte(word_at(offset + i % 4 * 4), i / 4 * 4, 4); }

uint five_bits(uint offset, uint i) {
  return nibbles(offset + 4, i) | bits_at(offset, 4 * i, 4) * 0x02040810u & 0x10101010u;
}

uint levels_of(uint codes) {
  uint found = 0;
  [[unroll]] for (uint shift = 0; shift < 32; shift += 8) {
    const uint code = codes >> shift & 15;
    const uint four = code < 8 ? (code < 4 ? LEVELS_0 : LEVELS_1) : (code < 12 ? LEVELS_2 : LEVELS_3);
    found |= (four >> code % 4 * 8 & 255) << shift;
  }
  return found;
}

float float_weight() {
  if (ENCODING == F16) return half_at(0);
  return flushed(uintBitsToFloat(ENCODING == BF16 ? unit_at(0, 2) << 16 : word_at(0)));
}

// The bytes of weights `4 * i` to `4 * i + 3` of the group's run `index`.
uint four_weights(uint index, uint i) {
  if (ENCODING == Q8_0) return word_at(2 + 4 * i) ^ (HAS_OFFSET ? 0x80808080u : 0);
  if (ENCODING == Q4_0) return nibbles(2, i);
  if (ENCODING == Q4_1) return nibbles(4, i);
  if (ENCODING == Q5_0) return five_bits(2, i);
  if (ENCODING == Q5_1) return five_bits(4, i);
  if (ENCODING == Q2_K) return in_each_byte(word_at(16 + index / 4 * 32 + 4 * i), index % 4 * 2, 2);
  if (ENCODING == Q3_K) {
    return in_each_byte(word_at(32 + index / 4 * 32 + 4 * i), index % 4 * 2, 2) |
           in_each_byte(word_at(4 * i), index, 1) << 2;
  }
  if (ENCODING == Q4_K) return in_each_byte(word_at(16 + index / 2 * 32 + 4 * i), index % 2 * 4, 4);
  if (ENCODING == Q5_K) {
    return in_each_byte(word_at(48 + index / 2 * 32 + 4 * i), index % 2 * 4, 4) |
           in_each_byte(word_at(16 + 4 * i), index, 1) << 4;
  }
  if (ENCODING == Q6_K) {
    const uint side = index / 4, quarter = index % 4;
    return in_each_byte(word_at(64 * side + quarter % 2 * 32 + 4 * i), quarter / 2 * 4, 4) |
           in_each_byte(word_at(128 + 32 * side + 4 * i), 2 * quarter, 2) << 4;
  }
  return levels_of(nibbles(ENCODING == IQ4_XS ? 8 + 16 * index : ENCODING == MXFP4 ? 1 : 2, i));
}

float times(float factor, int step) {
  precise float product = factor * float(step);
  return product;
}

vec2 centred(float scale, int zero) { return vec2(scale, times(scale, zero)); }

// Q4_K's and Q5_K's 6-bit scale (0) or minimum (1) of run `index`, times its factor.
float six_bit_step(uint index, uint which) {
  const uint own = word_at(4 + 4 * which);
  const uint four = index < 4 ? in_each_byte(own, 0, 6) : in_each_byte(word_at(12), 4 * which, 4) | in_each_byte(own, 6, 2) << 4;
  return times(half_at(2 * which), int(four >> index % 4 * 8 & 255));
}

// Each weight of this part of the run is `x * byte - y`.
vec2 scaling_of(uint index, uint part) {
  if (ENCODING == Q4_0) return centred(half_at(0), 8);
  if (ENCODING == Q5_0) return centred(half_at(0), 16);
  if (ENCODING == Q4_1 || ENCODING == Q5_1) return vec2(half_at(0), from_half(unit_at(2, 2) ^ 0x8000));
  if (ENCODING == Q2_K) {
    const uint both = bits_at(0, 16 * index + 8 * part, 8);
    return vec2(times(half_at(80), int(both & 15)), times(half_at(82), int(both >> 4)));
  }
  if (ENCODING == Q3_K) {
    const uint four = in_each_byte(word_at(96 + index / 2 % 2 * 4), index / 4 * 4, 4) |
                      in_each_byte(word_at(104), index / 2 * 2, 2) << 4;
    return centred(times(half_at(108), int(four >> (index % 2 * 16 + part * 8) & 63) - 32), 4);
  }
  if (ENCODING == Q4_K || ENCODING == Q5_K) return vec2(six_bit_step(index, 0), six_bit_step(index, 1));
  if (ENCODING == Q6_K) {
    return centred(times(half_at(208), int(bits_at(192, 16 * index + 8 * part, 8) << 24) >> 24), 32);
  }
  if (ENCODING == IQ4_XS) {
    const uint step = bits_at(4, 4 * index, 4) | (unit_at(2, 2) >> 2 * index & 3) << 4;
    return centred(times(half_at(0), int(step) - 32), 128);
  }
  if (ENCODING == MXFP4) return centred(uintBitsToFloat((max(unit_at(0, 1), 1) - 1) << 23), 16);  // Halved.
  return centred(half_at(0), 128);
}
