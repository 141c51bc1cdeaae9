#version 450
// The input of a product: tokens as they are, or the activation of a gate and an up. A group of threads makes one run.
#extension GL_GOOGLE_include_directive : require
#include "operands.glsl"

layout(local_size_x = 32) in;

layout(constant_id = 1) const uint COLUMNS = 32;
layout(constant_id = 2) const bool QUANTIZES = true;

#include "arithmetic.glsl"
#include "formula.glsl"

shared float values[RUN];
shared int bytes[RUN];

// As `quantize` in ../../cpu/product_loops.h. Its sums are of whole numbers, so their order does not matter.
void quantize(float value, uint lane, uint run_start) {
  values[lane] = abs(value);
  barrier();
  float peak = 0;
  [[unroll]] for (uint i = 0; i < RUN; ++i) peak = larger(peak, values[i]);
  precise float scaled = value * (peak > 1e-30 ? divide(127, peak) : 0), unflushed = peak * (1.0 / 127);
  bytes[lane] = int(roundEven(scaled));
  barrier();
  if (lane >= QUANTIZED_WORDS) return;
  ivec2 halves = ivec2(0);
  [[unroll]] for (uint i = 0; i < RUN; ++i) halves[2 * i / RUN] += bytes[i];
  uint word = 0;
  [[unroll]] for (uint i = 0; i < 4; ++i) word |= (bytes[lane % SCALE_WORD * 4 + i] & 255) << 8 * i;
  const int multiple = lane == SCALE_WORD ? 1 : lane == SUM_WORD ? halves.x + halves.y : halves[lane % 2];
  precise float product = flushed(unflushed) * float(multiple);
  target.at[run_start + lane] = lane < SCALE_WORD ? word : floatBitsToUint(product);
}

void main() {
  const uint column = gl_GlobalInvocationID.x, row = gl_WorkGroupID.y, lane = gl_LocalInvocationID.x;
  const uint at = row * COLUMNS + min(column, COLUMNS - 1), run = row * ((COLUMNS + RUN - 1) / RUN) + gl_WorkGroupID.x;
  const float gate = flushed(uintBitsToFloat(first.at[at]));
  const float value = evaluate(gate, OPERAND_COUNT > 1 ? uintBitsToFloat(second.at[at]) : 0);
  if (QUANTIZES) {
    quantize(value, lane, run * QUANTIZED_WORDS);
  } else {
    target.at[run * RUN + lane] = floatBitsToUint(value);
  }
}
