// A formula for one thread's values, as ../../cpu/formula_loops.h has it for many.
#pragma once

#include "arithmetic.h"
#include "formula_steps.h"

namespace colibri {

// `operand(index)` gives that operand's value.
template <typename Operand>
COLIBRI_INLINE float evaluate(const Formula& formula, Operand operand) {
  float registers[kMostOperands + kMostSteps];
  const int operands = formula.operand_count, steps = formula.step_count;
  COLIBRI_UNROLL for (int index = 0; index < kMostOperands; ++index) {
    if (index < operands) registers[index] = operand(index);
  }
  for (int index = 0; index < steps; ++index) {
    const Step step = formula.steps[index];
    with_function_of(step, [&](auto function) {
      registers[operands + index] =
          function(registers[step.inputs[0]], registers[step.inputs[1]], registers[step.inputs[2]]);
    });
  }
  return registers[operands + steps - 1];
}

}  // namespace colibri
