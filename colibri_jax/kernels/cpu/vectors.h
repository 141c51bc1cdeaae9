// Vector types and loads. Each isa_*.cc defines kLanes and includes this, then defines its primitives and
// includes loops.h. All of it has internal linkage, so that no instruction leaks into another set's code.
#pragma once

#include "kernel_set.h"

#define COLIBRI_INLINE inline __attribute__((always_inline))
#define COLIBRI_INLINE_LAMBDA __attribute__((always_inline))
#define COLIBRI_UNROLL _Pragma("GCC unroll 16")

namespace colibri {
namespace {

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using I16 = int16_t __attribute__((vector_size(4 * kLanes)));  // Two in each lane.
using U16 = uint16_t __attribute__((vector_size(2 * kLanes)));
using S16 = int16_t __attribute__((vector_size(2 * kLanes)));  // One in each lane.
using I8 = int8_t __attribute__((vector_size(kLanes)));
using Bytes16 = uint8_t __attribute__((vector_size(16)));

template <typename T>
COLIBRI_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
COLIBRI_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// The first `count` lanes, and zeros after them.
template <typename T>
COLIBRI_INLINE T load_first(const void* from, int count) {
  if (count >= kLanes) return load<T>(from);
  T value{};
  if (count > 0) __builtin_memcpy(&value, from, count * (sizeof value / kLanes));
  return value;
}

COLIBRI_INLINE void store_first(float* to, F32 value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

COLIBRI_INLINE F32 splat(float value) { return value - F32{}; }
COLIBRI_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }
COLIBRI_INLINE F32 as_floats(U32 bits) { return (F32)bits; }
COLIBRI_INLINE U32 bits_of(F32 value) { return (U32)value; }
COLIBRI_INLINE U16 narrow(U32 value) { return __builtin_convertvector(value, U16); }
COLIBRI_INLINE F32 larger(F32 a, F32 b) { return a > b ? a : b; }
COLIBRI_INLINE F32 smaller(F32 a, F32 b) { return a < b ? a : b; }
COLIBRI_INLINE F32 magnitude(F32 value) { return (F32)((U32)value & 0x7fffffff); }

COLIBRI_INLINE F32 square_root(F32 value) {
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = __builtin_sqrtf(value[lane]);
  return value;
}

COLIBRI_INLINE F32 rounded_down(F32 value) {
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = __builtin_floorf(value[lane]);
  return value;
}

// To the nearest integer, ties to even, for magnitudes below 2^22.
COLIBRI_INLINE F32 rounded(F32 value) { return value + 0x1.8p23f - 0x1.8p23f; }

// Call `body` with Size<count>, for a count from 1 to Most that is known only at run time.
template <int N>
struct Size {
  static constexpr int value = N;
};

template <int Most, typename Body>
COLIBRI_INLINE void with_size(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_size<Most - 1>(count, body);
  }
  body(Size<Most>{});
}

}  // namespace
}  // namespace colibri
