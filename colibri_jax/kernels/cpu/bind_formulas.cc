// The handlers of a family's own arithmetic: a formula over operands that broadcast, and Sinkhorn's normalisation.
#include <array>

#include "binding.h"

namespace colibri {
namespace {

using Operands = std::array<Strided, kMostOperands>;

Operands moved(Operands operands, const Axis& axis, int64_t steps) {
  for (int index = 0; index < kMostOperands; ++index) operands[index].values += steps * axis.strides[index];
  return operands;
}

Operands along(Operands operands, const Axis& axis) {
  for (int index = 0; index < kMostOperands; ++index) operands[index].stride = axis.strides[index];
  return operands;
}

struct Evaluation {
  const KernelSet& kernels;
  const Formula& formula;
  const Broadcast& shape;

  // Neighbouring results on the innermost axis. `operands` point at the values of the first.
  void results(const Operands& operands, int count, float* out) const {
    const Axis& inner = shape.axes[kMostAxes - 1];
    if (!shape.summed.size) return kernels.evaluate(formula, along(operands, inner).data(), count, out);
    if (!shape.sums_last_axis) return sum_in_order(along(operands, inner), count, out);
    for (int i = 0; i < count; ++i) out[i] = sum_in_partials(along(moved(operands, inner, i), shape.summed));
  }

  void sum_in_order(const Operands& operands, int count, float* sums) const {
    float terms[kFormulaValues];
    std::fill_n(sums, count, 0.0f);
    for (int64_t term = 0; term < shape.summed.size; ++term) {
      kernels.evaluate(formula, moved(operands, shape.summed, term).data(), count, terms);
      for (int i = 0; i < count; ++i) sums[i] += terms[i];
    }
  }

  float sum_in_partials(const Operands& operands) const {
    float terms[kFormulaValues], partials[kSumPartials] = {};
    for (int64_t first = 0; first < shape.summed.size; first += kFormulaValues) {
      const int count = std::min<int64_t>(kFormulaValues, shape.summed.size - first);
      kernels.evaluate(formula, moved(operands, shape.summed, first).data(), count, terms);
      int i = 0;
      for (; i + kSumPartials <= count; i += kSumPartials) {
        for (int lane = 0; lane < kSumPartials; ++lane) partials[lane] += terms[i + lane];
      }
      for (; i < count; ++i) partials[i % kSumPartials] += terms[i];
    }
    return std::accumulate(partials, partials + kSumPartials, 0.0f);
  }
};

ffi::Error evaluate(int32_t isa, int32_t threads, Words formula_words, Words shape_words, ffi::RemainingArgs arrays,
                    Out<Floats> out) {
  const auto formula = from_words<Formula>(formula_words);
  const auto shape = from_words<Broadcast>(shape_words);
  const Evaluation evaluation{kernel_set(isa), formula, shape};
  Operands first{};
  for (size_t index = 0; index < arrays.size(); ++index) first[index].values = arrays.get<Floats>(index)->typed_data();

  // A piece is some neighbouring results on the innermost axis, and a task is some pieces.
  const Axis& inner = shape.axes[kMostAxes - 1];
  const int64_t terms = std::max<int64_t>(shape.summed.size, 1);
  const int64_t most_results = shape.sums_last_axis ? divide_up(kFormulaValues, terms) : kFormulaValues;
  const int64_t piece_size = std::min(most_results, inner.size), row_pieces = divide_up(inner.size, piece_size);
  const int64_t pieces = out->element_count() / inner.size * row_pieces;
  const int64_t task_pieces = divide_up(kTaskValues, piece_size * terms);
  Team(threads, kernel_set(isa)).for_each(divide_up(pieces, task_pieces), [&](int64_t task) {
    for (int64_t piece = task * task_pieces; piece < std::min(pieces, (task + 1) * task_pieces); ++piece) {
      const int64_t row = piece / row_pieces, column = piece % row_pieces * piece_size;
      Operands operands = moved(first, inner, column);
      for (int64_t axis = kMostAxes - 2, rest = row; rest; rest /= shape.axes[axis--].size) {
        operands = moved(operands, shape.axes[axis], rest % shape.axes[axis].size);
      }
      evaluation.results(operands, std::min(piece_size, inner.size - column),
                         out->typed_data() + row * inner.size + column);
    }
  });
  return ffi::Error::Success();
}

// Divide each row or each column by its sum. A line's values are `along` apart, and the lines `across`.
void normalize_lines(float* matrix, int64_t size, int64_t across, int64_t along, float epsilon) {
  for (int64_t line = 0; line < size; ++line) {
    float sum = 0;
    for (int64_t i = 0; i < size; ++i) sum += matrix[line * across + i * along];
    for (int64_t i = 0; i < size; ++i) matrix[line * across + i * along] /= sum + epsilon;
  }
}

ffi::Error sinkhorn(int32_t isa, int32_t threads, int32_t rounds, float epsilon, Floats logits, Out<Floats> out) {
  const int64_t size = dimension(logits, 1);
  Team(threads, kernel_set(isa)).for_each(dimension(logits, 0), [&](int64_t token) {
    float* matrix = out->typed_data() + token * size * size;
    for (int64_t row = 0; row < size; ++row) {
      const float* own = logits.typed_data() + (token * size + row) * size;
      const float peak = *std::max_element(own, own + size);
      for (int64_t i = 0; i < size; ++i) matrix[row * size + i] = std::exp(own[i] - peak);
    }
    normalize_lines(matrix, size, size, 1, 0);
    for (int64_t i = 0; i < size * size; ++i) matrix[i] += epsilon;
    for (int32_t round = 0; round < rounds; ++round) {
      if (round) normalize_lines(matrix, size, size, 1, epsilon);
      normalize_lines(matrix, size, 1, size, epsilon);
    }
  });
  return ffi::Error::Success();
}

}  // namespace

// clang-format off
COLIBRI_HANDLER(evaluate, evaluate, .Attr<Words>("formula").Attr<Words>("shape").RemainingArgs().Ret<Floats>());
COLIBRI_HANDLER(sinkhorn, sinkhorn, .Attr<int32_t>("rounds").Attr<float>("epsilon").Arg<Floats>().Ret<Floats>());
// clang-format on

}  // namespace colibri
