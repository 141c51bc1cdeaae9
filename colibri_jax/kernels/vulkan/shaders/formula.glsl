// An activation function, by the steps of ../../cpu/formula_steps.h. The loop over them is folded when it is compiled.

const uint MOST_STEPS = 32;
const uint CONSTANT = 0, ADD = 1, SUBTRACT = 2, MULTIPLY = 3, DIVIDE = 4, MAXIMUM = 5, MINIMUM = 6, IF_NEGATIVE = 7;
const uint ABS = 8, FLOOR = 9, EXP = 11, TANH = 13, TIMES_SIGMOID = 14, GELU = 15;

float larger(float a, float b) { return a > b ? a : b; }
float smaller(float a, float b) { return a < b ? a : b; }

float exponential(float x) {
  const float bounded = smaller(88, larger(-87, x));
  precise float octaves = bounded * 1.44269504;
  const float n = roundEven(octaves), r = multiply_add(n, 2.12194440e-4, multiply_add(n, -0.693359375, bounded));
  const float taylor[] = {1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5, 1, 1};
  float series = 1.0 / 5040;
  [[unroll]] for (uint i = 0; i < 7; ++i) series = multiply_add(series, r, taylor[i]);
  precise float result = series * intBitsToFloat((int(n) + 127) << 23);
  return x < -87 ? 0 : result;
}

float hyperbolic_tangent(float x) {
  precise float square = x * x, twice = 2 * abs(x);
  precise float below = exponential(twice) + 1;
  precise float far = 1 - divide(2, below);
  precise float high_terms = (square * (-1382.0 / 155925) + 62.0 / 2835) * square - 17.0 / 315;
  precise float near = x + x * square * ((high_terms * square + 2.0 / 15) * square - 1.0 / 3);
  return abs(x) < 0.35 ? near : x < 0 ? -far : far;
}

float gelu(float x) {
  const float coefficients[] = {4.88906e-5, 3.80036e-5, 3.2776263e-3, 2.11410061e-2, 4.98673470e-2, 1};
  const float size = smaller(16, abs(x));
  precise float power = 5.3830e-6, halved = size * 0.5;
  [[unroll]] for (uint i = 0; i < 6; ++i) power = multiply_add(power, size, coefficients[i]);
  [[unroll]] for (uint i = 0; i < 4; ++i) power *= power;
  precise float result = larger(0, x) - divide(halved, power);
  return result;
}

float apply(uint operation, float a, float b, float c) {
  precise float sum = a + b, difference = a - b, product = a * b, sigmoid_inverse = 1 + exponential(-b);
  switch (operation) {
    case ADD: return sum;
    case SUBTRACT: return difference;
    case MULTIPLY: return product;
    case DIVIDE: return divide(a, b);
    case MAXIMUM: return larger(a, b);
    case MINIMUM: return smaller(a, b);
    case IF_NEGATIVE: return a < 0 ? b : c;
    case ABS: return abs(a);
    case FLOOR: return floor(a);
    case EXP: return exponential(a);
    case TANH: return hyperbolic_tangent(a);
    case TIMES_SIGMOID: return divide(a, sigmoid_inverse);
    default: return gelu(a);
  }
}

layout(constant_id = 3) const uint OPERAND_COUNT = 1;
layout(constant_id = 4) const uint STEP_COUNT = 0;

// A step is two constants: its operation and its three inputs in a byte each, and the bits of its constant.
#define STEP(n) \
  layout(constant_id = 5 + 2 * n) const uint CODE_##n = 0; \
  layout(constant_id = 6 + 2 * n) const uint VALUE_##n = 0;
#define EACH_STEP(DO) \
  DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) DO(8) DO(9) DO(10) DO(11) DO(12) DO(13) DO(14) DO(15) \
  DO(16) DO(17) DO(18) DO(19) DO(20) DO(21) DO(22) DO(23) DO(24) DO(25) DO(26) DO(27) DO(28) DO(29) DO(30) DO(31)
EACH_STEP(STEP)

uvec2 step_at(uint index) {
#define IF_WANTED(n) if (index == n) return uvec2(CODE_##n, VALUE_##n);
  EACH_STEP(IF_WANTED)
  return uvec2(0);
}

float evaluate(float gate, float up) {
  float registers[2 + STEP_COUNT];
  registers[0] = gate, registers[1] = up;
  [[unroll]] for (uint index = 0; index < STEP_COUNT; ++index) {
    const uvec2 step = step_at(index);
    const uint operation = step.x & 255;
    const float a = registers[step.x >> 8 & 255], b = registers[step.x >> 16 & 255], c = registers[step.x >> 24];
    registers[OPERAND_COUNT + index] = flushed(operation == CONSTANT ? uintBitsToFloat(step.y) : apply(operation, a, b, c));
  }
  return registers[OPERAND_COUNT + STEP_COUNT - 1];
}
