// The arithmetic of the CPU's kernels, with a thread in place of a vector lane.
//
// Every kernel here adds its terms in the order of its twin in ../../cpu, and so gives that twin's bits. The CPU's
// instruction sets differ in four ways, which modules.py states for the one that is to be matched:
//
//   kLanes                 how many partial sums a softmax, or a latent score, has
//   kAddsNeighboursFirst   the order in which those are added up
//   kFuses                 whether `multiply_add` rounds once
//   kSignedBytes           whether 8-bit weights are signed, or else raised by 128
#pragma once

#include "machine.h"
#include "kernel_set.h"

namespace colibri {

using F32 = float;
using I32 = int32_t;
using U32 = uint32_t;
using U16 = uint16_t;
using S16 = int16_t;
using I8 = int8_t;

constexpr int kWarp = 32, kThreads = 256;  // As in ../launches.py.
constexpr int kMostExperts = 4096;         // Of a layer, as in models/family.py.

// A float among the members of a kernel's parameter, each of which takes 8 bytes.
struct alignas(8) Real {
  float value;
};

struct alignas(16) FourFloats {
  float at[4];
};

struct alignas(16) FourWords {
  uint32_t at[4];
};

COLIBRI_INLINE float as_floats(uint32_t bits) { return __uint_as_float(bits); }
COLIBRI_INLINE uint32_t bits_of(float value) { return __float_as_uint(value); }
COLIBRI_INLINE float splat(float value) { return value; }
COLIBRI_INLINE float magnitude(float value) { return fabsf(value); }
COLIBRI_INLINE float square_root(float value) { return sqrtf(value); }
COLIBRI_INLINE float rounded_down(float value) { return floorf(value); }
COLIBRI_INLINE float to_float(int32_t value) { return static_cast<float>(value); }
COLIBRI_INLINE uint32_t widen(uint16_t value) { return value; }
COLIBRI_INLINE int32_t widen(int8_t value) { return value; }
COLIBRI_INLINE uint16_t narrow(uint32_t value) { return static_cast<uint16_t>(value); }
COLIBRI_INLINE float infinity() { return as_floats(0x7f800000u); }
COLIBRI_INLINE float multiply_add(float a, float b, float sum) { return kFuses ? fmaf(a, b, sum) : a * b + sum; }
COLIBRI_INLINE float rounded(float value) { return value + 0x1.8p23f - 0x1.8p23f; }

template <typename T>
COLIBRI_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <typename T>
COLIBRI_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

COLIBRI_INLINE int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }

// Of each group of so many neighbouring lanes.
template <int Group>
COLIBRI_INLINE float largest_among(float value) {
  COLIBRI_UNROLL for (int mask = 1; mask < Group; mask *= 2) value = larger(value, from_lane(value, mask));
  return value;
}

// The CPU adds its lanes up as a balanced tree. This is the lane at each leaf, from left to right.
COLIBRI_INLINE int lane_at_leaf(int leaf) {
  if (kAddsNeighboursFirst) return leaf;
  int lane = 0;
  COLIBRI_UNROLL for (int bit = 1; bit < kLanes; bit *= 2) lane = 2 * lane + (leaf & bit ? 1 : 0);
  return lane;
}

COLIBRI_INLINE float sum_of_lanes(const float* lanes) {
  float sums[kLanes];
  COLIBRI_UNROLL for (int leaf = 0; leaf < kLanes; ++leaf) sums[leaf] = lanes[lane_at_leaf(leaf)];
  COLIBRI_UNROLL for (int apart = 1; apart < kLanes; apart *= 2) {
    COLIBRI_UNROLL for (int leaf = 0; leaf < kLanes; leaf += 2 * apart) sums[leaf] += sums[leaf + apart];
  }
  return sums[0];
}

// The sum of `term(index)`, in so many partial sums that take the terms in turn. The whole block calls it.
template <int Partials, typename Term>
COLIBRI_INLINE float ordered_sum(int count, Term term) {
  constexpr int kRound = 2048;
  __shared__ float terms[kRound], partials[Partials];
  float partial = 0, total = 0;
  for (int first = 0; first < count; first += kRound) {
    const int size = smaller(kRound, count - first);
    for (int i = threadIdx.x; i < size; i += blockDim.x) terms[i] = term(first + i);
    __syncthreads();
    if (threadIdx.x < Partials) {
      for (int i = threadIdx.x; i < size; i += Partials) partial += terms[i];
      partials[threadIdx.x] = partial;
    }
    __syncthreads();
  }
  COLIBRI_UNROLL for (int i = 0; i < Partials; ++i) total += partials[i];
  return total;
}

// The factor that brings values up to this magnitude into the range of a byte.
COLIBRI_INLINE float to_bytes(float peak) { return peak > 1e-30f ? 127 / peak : 0; }
COLIBRI_INLINE float from_bytes(float peak) { return peak * (1.0f / 127); }

// As ../../cpu/exponential.h.
COLIBRI_INLINE float exponential(float x) {
  const float bounded = smaller(88.0f, larger(-87.0f, x)), n = rounded(bounded * 1.44269504f);
  const float r = multiply_add(n, 2.12194440e-4f, multiply_add(n, -0.693359375f, bounded));
  const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  float series = 1.0f / 5040;
  COLIBRI_UNROLL for (int i = 0; i < 7; ++i) series = multiply_add(series, r, taylor[i]);
  return x < -87 ? 0 : series * as_floats((static_cast<int32_t>(n) + 127) << 23);
}

COLIBRI_INLINE float swiglu(float gate, float up) { return gate / (1 + exponential(-gate)) * up; }

// What the CPU's kernels get from `expf`. That is not always the nearest float: glibc and musl round a power of two in
// steps of 1/32 times a cubic, with the coefficients of Arm's Optimized Routines.
COLIBRI_INLINE float library_exp(float x) {
  const double power = static_cast<double>(smaller(100.0f, larger(-110.0f, x))) * 0x1.71547652b82fep0;
  const double step = rint(32 * power) / 32, rest = power - step;
  const double cubic = ((0x1.c6af84b912394p-5 * rest + 0x1.ebfce50fac4f3p-3) * rest + 0x1.62e42ff0c52d6p-1) * rest + 1;
  return static_cast<float>(exp2(step) * cubic);
}

COLIBRI_INLINE float sigmoid(float x) { return 1 / (1 + library_exp(-x)); }

}  // namespace colibri
