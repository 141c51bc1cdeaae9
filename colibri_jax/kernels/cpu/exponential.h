// The exponential, and the activation function built on it.
#pragma once

namespace colibri {
namespace {

// e^x as 2^n * e^r with |r| <= ln(2) / 2, to about one unit in the last place. Exactly zero below -87.
COLIBRI_INLINE F32 exponential(F32 x) {
  const F32 bounded = smaller(splat(88), larger(splat(-87), x));
  const F32 n = rounded(bounded * 1.44269504f);
  const F32 r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), bounded));
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  F32 series = splat(1.0f / 5040);
  COLIBRI_UNROLL for (int i = 0; i < 7; ++i) series = multiply_add(series, r, splat(kTaylor[i]));
  const F32 power = (F32)((__builtin_convertvector(n, I32) + 127) << 23);
  return x < -87 ? F32{} : series * power;
}

void swiglu(const float* gate, const float* up, int64_t count, float* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const int lanes = count - i < kLanes ? count - i : kLanes;
    const F32 x = load_first<F32>(gate + i, lanes);
    store_first(out + i, x / (1 + exponential(-x)) * load_first<F32>(up + i, lanes), lanes);
  }
}

}  // namespace
}  // namespace colibri
