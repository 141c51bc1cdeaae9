// One token's part in pooling one channel, as `Ops.pool` describes it. The GPU shares this.
#pragma once

namespace colibri {

// Where the floats of a mean lie whose weights are a softmax. All zeros is the mean of nothing.
struct RunningMean {
  enum { kPeak, kTotal, kSum, kFloats };
};

// `means` has the next group's, if groups overlap, and then the current one's. The token's value and score for each are
// `apart`. Gives the current group's mean so far.
template <typename Exp>
inline float pool_channel(float* means, int groups, bool starts_group, const float* values, const float* scores,
                          int apart, Exp exp) {
  for (int i = groups * RunningMean::kFloats - 1; starts_group && i >= 0; --i) {
    means[i] = i < RunningMean::kFloats ? 0 : means[i - RunningMean::kFloats];
  }
  float mean = 0;
  for (int group = 0; group < groups; ++group, means += RunningMean::kFloats) {
    float &peak = means[RunningMean::kPeak], &total = means[RunningMean::kTotal], &sum = means[RunningMean::kSum];
    const float value = values[group * apart], score = scores[group * apart];
    if (total == 0 || score > peak) {
      const float kept = total == 0 ? 0 : exp(peak - score);
      peak = score, total = total * kept + 1, sum = sum * kept + value;
    } else {
      const float weight = exp(score - peak);
      total += weight, sum += weight * value;
    }
    mean = sum / total;
  }
  return mean;
}

}  // namespace colibri
