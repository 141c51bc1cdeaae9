// A formula over a stretch of values, one step at a time, so that choosing a step's code costs little for each value.
#pragma once

#include "formula_steps.h"

namespace colibri {
namespace {

// Whole vectors of neighbouring values are read where they lie, and the last step writes them where they belong.
void evaluate(const Formula& formula, const Strided* operands, int count, float* out) {
  alignas(64) float room[kMostOperands + kMostSteps][kFormulaValues];
  const float* registers[kMostOperands + kMostSteps];
  const int padded = (count + kLanes - 1) / kLanes * kLanes, last = formula.operand_count + formula.step_count - 1;
  registers[0] = room[0];  // What a step takes for an input that it lacks.
  for (int index = 0; index < formula.operand_count; ++index) {
    const auto [from, stride] = operands[index];
    float* to = room[index];
    registers[index] = to;
    if (stride == 1 && count == padded) {
      registers[index] = from;
    } else if (stride == 1) {
      for (int i = 0; i < padded; i += kLanes) store(to + i, load_first<F32>(from + i, count - i));
    } else if (stride == 0) {
      for (int i = 0; i < padded; i += kLanes) store(to + i, splat(*from));
    } else {
      for (int i = 0; i < padded; ++i) to[i] = i < count ? from[i * stride] : 0;
    }
  }
  for (int index = formula.operand_count; index <= last; ++index) {
    const Step& step = formula.steps[index - formula.operand_count];
    const float *a = registers[step.inputs[0]], *b = registers[step.inputs[1]], *c = registers[step.inputs[2]];
    float* result = index == last && count == padded ? out : room[index];
    registers[index] = result;
    with_function_of(step, [&](auto function) COLIBRI_INLINE_LAMBDA {
      for (int i = 0; i < padded; i += kLanes) {
        store(result + i, function(load<F32>(a + i), load<F32>(b + i), load<F32>(c + i)));
      }
    });
  }
  if (registers[last] == out) return;
  for (int i = 0; i < padded; i += kLanes) store_first(out + i, load<F32>(registers[last] + i), count - i);
}

}  // namespace
}  // namespace colibri
