// Arithmetic that rounds as the CPU's kernels do.
//
// Vulkan promises a correctly rounded sum and product, if they are `precise`. It promises neither that `fma` fuses nor
// an exact quotient, and it may keep subnormals, which the CPU flushes.

const uint FUSED_BY_DEVICE = 0, FUSED_BY_STEPS = 1, NOT_FUSED = 2;  // As `Fusion` in programs.py.
layout(constant_id = 0) const uint FUSION = FUSED_BY_DEVICE;

const uint SIGN = 0x80000000u, MANTISSA = 0x7fffffu;

float flushed(float x) {
  const uint bits = floatBitsToUint(x);
  return uintBitsToFloat((bits & ~SIGN) <= MANTISSA ? bits & SIGN : bits);
}

// The rounded sum, and what it lacks.
vec2 exact_sum(float a, float b) {
  precise float sum = a + b;
  precise float b_share = sum - a;
  precise float error = (a - (sum - b_share)) + (b - b_share);
  return vec2(sum, error);
}

// The same for a product, from halves of 12 bits.
vec2 exact_product(float a, float b) {
  const float a_high = uintBitsToFloat(floatBitsToUint(a) & ~0xfffu);
  const float b_high = uintBitsToFloat(floatBitsToUint(b) & ~0xfffu);
  precise float a_low = a - a_high, b_low = b - b_high, product = a * b;
  precise float error = (((a_high * b_high - product) + a_high * b_low) + a_low * b_high) + a_low * b_low;
  return vec2(product, error);
}

// Boldo and Melquiond's way: the two errors are added with rounding to odd, so that the last sum rounds only once.
float fused_by_steps(float a, float b, float c) {
  const vec2 product = exact_product(a, b), sum = exact_sum(c, product.x), rest = exact_sum(sum.y, product.y);
  uint odd = floatBitsToUint(rest.x);
  if (rest.y != 0 && (odd & 1) == 0) odd += (rest.y > 0) == (rest.x > 0) ? 1 : ~0u;
  precise float result = sum.x + uintBitsToFloat(odd);
  return rest.x == 0 || isinf(sum.x) ? sum.x : result;
}

float multiply_add(float a, float b, float c) {
  if (FUSION == FUSED_BY_STEPS) return fused_by_steps(a, b, c);
  precise float result = FUSION == NOT_FUSED ? a * b + c : fma(a, b, c);
  return result;
}

// Correctly rounded. The device's own quotient is within a few units, and the remainder corrects it.
float divide(float a, float b) {
  const uint a_bits = floatBitsToUint(a), b_bits = floatBitsToUint(b), sign = (a_bits ^ b_bits) & SIGN;
  const uint a_exponent = a_bits >> 23 & 255, b_exponent = b_bits >> 23 & 255;
  if (a_exponent % 255 == 0 || b_exponent % 255 == 0) {
    precise float special = a / b;
    return a_exponent == 0 && b_exponent % 255 != 0 ? uintBitsToFloat(sign) : special;
  }
  const uint divisor = (b_bits & MANTISSA) + (1 << 23), mantissa = (a_bits & MANTISSA) + (1 << 23);
  const uint doubling = mantissa < divisor ? 1 : 0, dividend = mantissa << doubling;
  precise float estimate = float(dividend) / float(divisor) * 16777216.0;
  const uint too_low = uint(estimate) - 32;
  const uint quotient = too_low + ((dividend << 24) - too_low * divisor) / divisor;  // The remainder fits 32 bits.
  const uint rounded = (quotient + 1) >> 1;                                          // A quotient is never a tie.
  const int exponent = int(a_exponent - b_exponent - doubling + 126 + (rounded >> 23));
  return uintBitsToFloat(sign | (exponent < 1 ? 0 : exponent > 254 ? 255 << 23 : exponent << 23 | rounded & MANTISSA));
}

// A device may flush a subnormal half, and the CPU does not.
float from_half(uint bits) {
  precise float tiny = float(bits & 0x3ff) * 5.9604644775390625e-8;
  return (bits & 0x7c00) == 0 ? uintBitsToFloat(floatBitsToUint(tiny) | (bits & 0x8000) << 16) : unpackHalf2x16(bits).x;
}
