// A formula and the shapes of its operands, as ../formulas.py and ../broadcasting.py write them. The GPU shares this.
#pragma once

#include <cstdint>

namespace colibri {

constexpr int kMostOperands = 6, kMostSteps = 32, kMostAxes = 4;
constexpr int kSumPartials = 16;

enum class Operation : uint8_t {
  kConstant,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kMinimum,
  kIfNegative,
  kAbs,
  kFloor,
  kSqrt,
  kExp,
  kLog1p,
  kTanh,
  kTimesSigmoid,
  kGelu,
};

struct Step {
  Operation operation;
  uint8_t inputs[3];  // Registers. The operands are the first, and each step's result is the next.
  float constant;
};

struct Formula {
  int64_t operand_count, step_count;
  Step steps[kMostSteps];
};

struct Axis {
  int64_t size, strides[kMostOperands];
};

struct Broadcast {
  Axis axes[kMostAxes];  // Of the result.
  Axis summed;           // Of size 0 if there is no sum.
  int64_t sums_last_axis;
};

}  // namespace colibri
