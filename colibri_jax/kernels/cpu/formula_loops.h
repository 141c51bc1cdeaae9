// A formula over a stretch of values, one step at a time, so that choosing a step's code costs little for each value.
#pragma once

#include "formula_steps.h"

namespace colibri {
namespace {

void evaluate(const Formula& formula, const Strided* operands, int count, float* out) {
  F32 registers[kMostOperands + kMostSteps][kFormulaValues / kLanes];
  const int vectors = (count + kLanes - 1) / kLanes;
  for (int index = 0; index < formula.operand_count; ++index) {
    const auto [from, stride] = operands[index];
    F32* to = registers[index];
    if (stride == 1) {
      for (int v = 0; v < vectors; ++v) to[v] = load_first<F32>(from + v * kLanes, count - v * kLanes);
    } else if (stride == 0) {
      for (int v = 0; v < vectors; ++v) to[v] = splat(*from);
    } else {
      for (int i = 0; i < vectors * kLanes; ++i) to[i / kLanes][i % kLanes] = i < count ? from[i * stride] : 0;
    }
  }
  F32* result = registers[formula.operand_count - 1];
  for (int index = 0; index < formula.step_count; ++index) {
    const Step& step = formula.steps[index];
    const F32 *a = registers[step.inputs[0]], *b = registers[step.inputs[1]], *c = registers[step.inputs[2]];
    result = registers[formula.operand_count + index];
    with_function_of(step, [&](auto function) COLIBRI_INLINE_LAMBDA {
      for (int v = 0; v < vectors; ++v) result[v] = function(a[v], b[v], c[v]);
    });
  }
  for (int v = 0; v < vectors; ++v) store_first(out + v * kLanes, result[v], count - v * kLanes);
}

}  // namespace
}  // namespace colibri
