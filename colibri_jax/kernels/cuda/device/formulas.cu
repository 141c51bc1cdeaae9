// A family's own arithmetic, as in ../../cpu/bind_formulas.cc.
#include "evaluation.h"

namespace colibri {

// As `_evaluate` in ../ops.py lays it out.
struct Evaluation {
  const float* operands[kMostOperands];
  float* out;
  int64_t count;
  Broadcast shape;
  Formula formula;
};

namespace {

// The terms of one result.
class Terms {
 public:
  COLIBRI_INLINE Terms(const Evaluation& evaluation, int64_t result) : evaluation_(evaluation) {
    COLIBRI_UNROLL for (int i = 0; i < kMostOperands; ++i) firsts_[i] = evaluation.operands[i];
    COLIBRI_UNROLL for (int axis = kMostAxes - 1; axis >= 0; --axis) {
      const Axis& own = evaluation.shape.axes[axis];
      const int64_t rest = result / own.size, steps = result - rest * own.size;
      COLIBRI_UNROLL for (int i = 0; i < kMostOperands; ++i) firsts_[i] += steps * own.strides[i];
      result = rest;
    }
  }

  COLIBRI_INLINE float operator()(int term) const {
    const Axis& summed = evaluation_.shape.summed;
    return evaluate(evaluation_.formula, [&](int i) { return firsts_[i][term * summed.strides[i]]; });
  }

 private:
  const Evaluation& evaluation_;
  const float* firsts_[kMostOperands];
};

// Divide a row or a column by its sum.
COLIBRI_INLINE void normalize_line(float* line, int size, int apart, float epsilon) {
  float sum = 0;
  for (int i = 0; i < size; ++i) sum += line[i * apart];
  for (int i = 0; i < size; ++i) line[i * apart] /= sum + epsilon;
}

}  // namespace

// A thread for each result, which may be a sum that is added in order.
COLIBRI_KERNEL(evaluate_each, kThreads, Evaluation evaluation) {
  const int64_t result = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (result >= evaluation.count) return;
  const Terms terms(evaluation, result);
  float sum = 0;
  for (int term = 0; term < evaluation.shape.summed.size; ++term) sum += terms(term);
  evaluation.out[result] = evaluation.shape.summed.size ? sum : terms(0);
}

// Blocks: (result).
COLIBRI_KERNEL(evaluate_sum, kThreads, Evaluation evaluation) {
  const float sum = ordered_sum<kSumPartials>(evaluation.shape.summed.size, Terms(evaluation, blockIdx.x));
  if (!threadIdx.x) evaluation.out[blockIdx.x] = sum;
}

// A thread for each row, and then for each column. Blocks: (token).
COLIBRI_KERNEL(sinkhorn, kWarp, const float* logits, float* out, int size, int rounds, float epsilon) {
  __shared__ float matrix[kWarp * kWarp];
  const int line = threadIdx.x;
  const int64_t row_start = (int64_t{blockIdx.x} * size + line) * size;
  float* row = matrix + smaller(line, size - 1) * size;
  const int count = line < size ? size : 0;
  float peak = -infinity();
  for (int i = 0; i < count; ++i) peak = larger(peak, logits[row_start + i]);
  for (int i = 0; i < count; ++i) row[i] = library_exp(logits[row_start + i] - peak);
  normalize_line(row, count, 1, 0);
  for (int i = 0; i < count; ++i) row[i] += epsilon;
  for (int round = 0; round < rounds; ++round) {
    if (round) normalize_line(row, count, 1, epsilon);
    __syncthreads();
    normalize_line(matrix + line, count, size, epsilon);
    __syncthreads();
  }
  for (int i = 0; i < count; ++i) out[row_start + i] = row[i];
}

}  // namespace colibri
