// LayerNorm of one row. Its sums have `kSumPartials` partial sums in every instruction set, as a formula's do.
#pragma once

namespace colibri {
namespace {

// Replace the values from `first` on with `change(first, count)`, a vector at a time. Give the sum of their `term`s.
template <typename Change, typename Term>
COLIBRI_INLINE float change_and_sum(float* values, int width, Change change, Term term) {
  constexpr int kVectors = kSumPartials / kLanes;
  F32 partials[kVectors] = {};
  int first = 0;
  for (; first + kSumPartials <= width; first += kSumPartials) {
    COLIBRI_UNROLL for (int v = 0; v < kVectors; ++v) {
      const F32 changed = change(first + v * kLanes, kLanes);
      store(values + first + v * kLanes, changed);
      partials[v] += term(changed);
    }
  }
  float sums[kSumPartials], total = 0;
  COLIBRI_UNROLL for (int v = 0; v < kVectors; ++v) store(sums + v * kLanes, partials[v]);
  for (int i = first; i < width; ++i) {
    values[i] = change(i, 1)[0];
    sums[i % kSumPartials] += term(values[i]);
  }
  for (float sum : sums) total += sum;
  return total;
}

void layer_norm(const NormRow& row) {
  const auto [x, residual, weights, biases, out, width, epsilon] = row;
  const auto summed = [x = x, residual = residual](int first, int count) COLIBRI_INLINE_LAMBDA {
    const F32 values = load_first<F32>(x + first, count);
    return residual ? values + load_first<F32>(residual + first, count) : values;
  };
  const float mean = change_and_sum(out, width, summed, [](auto value) { return value; }) / width;
  const auto centred = [out = out, mean](int first, int count)
                           COLIBRI_INLINE_LAMBDA { return load_first<F32>(out + first, count) - mean; };
  const float variance = change_and_sum(out, width, centred, [](auto value) { return value * value; }) / width;
  const float factor = 1 / __builtin_sqrtf(variance + epsilon);
  for (int first = 0; first < width; first += kLanes) {
    const int count = width - first;
    const F32 scaled = load_first<F32>(out + first, count) * factor * load_first<F32>(weights + first, count);
    store_first(out + first, biases ? scaled + load_first<F32>(biases + first, count) : scaled, count);
  }
}

}  // namespace
}  // namespace colibri
