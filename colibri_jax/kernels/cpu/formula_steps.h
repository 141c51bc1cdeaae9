// What each step of a formula computes. The GPU compiles this too, with one float as an `F32`.
#pragma once

#include "formula.h"

namespace colibri {
namespace {

// 1 + x is 2^n * m with m near 1, and log(m) is twice the atanh of (m - 1) / (m + 1). The last term makes up for the
// rounding of 1 + x.
COLIBRI_INLINE F32 logarithm_1p(F32 x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3, kMantissa = 0x7fffff;
  const F32 sum = x + 1;
  const U32 above = bits_of(sum) - kRootOfHalf;
  const F32 n = to_float((I32)above >> 23), m = as_floats((above & kMantissa) + kRootOfHalf);
  const F32 ratio = (m - 1) / (m + 1), square = ratio * ratio;
  const F32 series = (((square * (2.0f / 9) + 2.0f / 7) * square + 2.0f / 5) * square + 2.0f / 3) * square + 2;
  return n * 0.693147181f + series * ratio + (x - (sum - 1)) / sum;
}

// Near zero, the exponential's rounding would be all that is left, so the Taylor series stands in.
COLIBRI_INLINE F32 hyperbolic_tangent(F32 x) {
  const F32 square = x * x, far = 1 - 2 / (exponential(2 * magnitude(x)) + 1);
  const F32 high_terms = (square * (-1382.0f / 155925) + 62.0f / 2835) * square - 17.0f / 315;
  const F32 near = x + x * square * ((high_terms * square + 2.0f / 15) * square - 1.0f / 3);
  return magnitude(x) < 0.35f ? near : x < 0 ? -far : far;
}

// x times the normal distribution's share below x. By formula 26.2.19 of Abramowitz and Stegun, the share beyond |x| is
// within 1.5e-7 of a half over a polynomial's 16th power.
COLIBRI_INLINE F32 gelu(F32 x) {
  const float coefficients[] = {4.88906e-5f, 3.80036e-5f, 3.2776263e-3f, 2.11410061e-2f, 4.98673470e-2f, 1};
  const F32 size = smaller(splat(16), magnitude(x));
  F32 power = splat(5.3830e-6f);
  COLIBRI_UNROLL for (int i = 0; i < 6; ++i) power = multiply_add(power, size, splat(coefficients[i]));
  COLIBRI_UNROLL for (int i = 0; i < 4; ++i) power *= power;
  return larger(splat(0), x) - size * 0.5f / power;
}

// Call `run(function)` with the step's function of its three inputs, so that a loop need not ask for it again.
template <typename Run>
COLIBRI_INLINE void with_function_of(const Step& step, Run run) {
  switch (step.operation) {
    case Operation::kConstant:
      return run([constant = step.constant](F32, F32, F32) { return splat(constant); });
    case Operation::kAdd:
      return run([](F32 a, F32 b, F32) { return a + b; });
    case Operation::kSubtract:
      return run([](F32 a, F32 b, F32) { return a - b; });
    case Operation::kMultiply:
      return run([](F32 a, F32 b, F32) { return a * b; });
    case Operation::kDivide:
      return run([](F32 a, F32 b, F32) { return a / b; });
    case Operation::kMaximum:
      return run([](F32 a, F32 b, F32) { return larger(a, b); });
    case Operation::kMinimum:
      return run([](F32 a, F32 b, F32) { return smaller(a, b); });
    case Operation::kIfNegative:
      return run([](F32 x, F32 then, F32 otherwise) { return x < 0 ? then : otherwise; });
    case Operation::kAbs:
      return run([](F32 x, F32, F32) { return magnitude(x); });
    case Operation::kFloor:
      return run([](F32 x, F32, F32) { return rounded_down(x); });
    case Operation::kSqrt:
      return run([](F32 x, F32, F32) { return square_root(x); });
    case Operation::kExp:
      return run([](F32 x, F32, F32) { return exponential(x); });
    case Operation::kLog1p:
      return run([](F32 x, F32, F32) { return logarithm_1p(x); });
    case Operation::kTanh:
      return run([](F32 x, F32, F32) { return hyperbolic_tangent(x); });
    case Operation::kTimesSigmoid:
      return run([](F32 x, F32 gate, F32) { return x / (1 + exponential(-gate)); });
    case Operation::kGelu:
      return run([](F32 x, F32, F32) { return gelu(x); });
  }
}

}  // namespace
}  // namespace colibri
