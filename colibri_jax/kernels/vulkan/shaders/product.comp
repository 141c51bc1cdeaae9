#version 450
// One matrix of an expert times a task's items. A thread is a row, and adds its terms in the order of the CPU's lane.
#extension GL_GOOGLE_include_directive : require
#include "operands.glsl"

layout(local_size_x = 64) in;  // As kRowsPerGroup in experts.cc.

layout(constant_id = 1) const uint TILE = 1;  // The most items in a task.
layout(constant_id = 2) const uint ROWS = 1;
layout(constant_id = 3) const uint COLUMNS = 32;
layout(constant_id = 4) const bool HAS_BIAS = false;
layout(constant_id = 5) const bool TAKES_TOKENS = true;  // Otherwise each item has an input of its own.

#include "arithmetic.glsl"
#include "encodings.glsl"

#ifdef INTEGER_DOT_PRODUCT
#extension GL_EXT_spirv_intrinsics : require
// OpSDot and OpSUDot. The last operand says that each word is four bytes.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int signed_dot(uint a, uint b, spirv_literal uint format);
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4452)
int mixed_dot(uint signed_bytes, uint unsigned_bytes, spirv_literal uint format);

int dot_of(uint activations, uint bytes) {
  const bool needs_eighth_bit = HAS_OFFSET && (ENCODING == Q8_0 || ENCODING == IQ4_NL || ENCODING == IQ4_XS);
  return needs_eighth_bit ? mixed_dot(activations, bytes, 0) : signed_dot(activations, bytes, 0);
}
#else
int dot_of(uint activations, uint bytes) {
  int sum = 0;
  [[unroll]] for (int shift = 0; shift < 32; shift += 8) {
    const int weight = HAS_OFFSET ? int(bitfieldExtract(bytes, shift, 8)) : bitfieldExtract(int(bytes), shift, 8);
    sum += weight * bitfieldExtract(int(activations), shift, 8);
  }
  return sum;
}
#endif

uint inputs[TILE];  // The first word of each item's.
float sums[TILE];

float float_at(uint word) { return uintBitsToFloat(first.at[word]); }

void add_column(uint column) {
  const float weight = float_weight();
  [[unroll]] for (uint t = 0; t < TILE; ++t) sums[t] = multiply_add(weight, float_at(inputs[t] + column), sums[t]);
}

void add_run(uint run) {
  const uint index = run % (GROUP_WEIGHTS / RUN), part_words = RUN / 4 / PARTS;
  [[unroll]] for (uint part = 0; part < PARTS; ++part) {
    int dots[TILE];
    [[unroll]] for (uint t = 0; t < TILE; ++t) dots[t] = 0;
    [[unroll]] for (uint word = 0; word < part_words; ++word) {
      const uint i = part * part_words + word, bytes = four_weights(index, i);
      [[unroll]] for (uint t = 0; t < TILE; ++t) dots[t] += dot_of(first.at[inputs[t] + run * QUANTIZED_WORDS + i], bytes);
    }
    const vec2 scaling = scaling_of(index, part);
    [[unroll]] for (uint t = 0; t < TILE; ++t) {
      const uint own = inputs[t] + run * QUANTIZED_WORDS;
      precise float scale = scaling.x * float_at(own + SCALE_WORD), less = -scaling.y;
      if (HAS_OFFSET) sums[t] = multiply_add(less, float_at(own + SUM_WORD + (PARTS == 1 ? 0 : 1 + part)), sums[t]);
      sums[t] = multiply_add(float(dots[t]), flushed(scale), sums[t]);
    }
  }
}

void main() {
  const uint row = gl_GlobalInvocationID.x, task = gl_WorkGroupID.y;
  if (row >= ROWS) return;
  const uint first_item = tasks.at[task].first_item, count = tasks.at[task].item_count;
  const uint start = tasks.at[task].offsets[matrix], runs = (COLUMNS + RUN - 1) / RUN;
  weights = tasks.at[task].block;
  [[unroll]] for (uint t = 0; t < TILE; ++t) {
    const uint item = first_item + min(t, count - 1);
    inputs[t] = (TAKES_TOKENS ? item_tokens.at[item] : item) * runs * (GROUP_WEIGHTS == 1 ? RUN : QUANTIZED_WORDS);
    sums[t] = 0;
  }
  if (GROUP_WEIGHTS == 1) {
    for (uint column = 0; column < COLUMNS; ++column) find_group(start, row, column), add_column(column);
  } else {
    for (uint run = 0; run < runs; ++run) find_group(start, row, run * RUN / GROUP_WEIGHTS), add_run(run);
  }
  [[unroll]] for (uint t = 0; t < TILE; ++t) {
    precise float sum = sums[t];
    if (HAS_BIAS) sum += biases.at[tasks.at[task].first_bias + bias_offset + row];
    if (t < count) target.at[(first_item + t) * ROWS + row] = floatBitsToUint(flushed(sum));
  }
}
