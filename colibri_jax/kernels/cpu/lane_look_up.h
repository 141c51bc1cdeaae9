// `look_up` for the sets that have no instruction for it.
#pragma once

namespace colibri {
namespace {

template <int Points, int Count>
COLIBRI_INLINE void look_up(const uint16_t* points, U32 (&pairs)[Count]) {
  uint16_t halves[2 * kLanes * Count];
  __builtin_memcpy(halves, pairs, sizeof halves);
  _Pragma("GCC unroll 8") for (uint16_t& half : halves) half = points[half];
  __builtin_memcpy(pairs, halves, sizeof halves);
}

}  // namespace
}  // namespace colibri
