// `look_up` for the sets that have no instruction for it.
#pragma once

namespace colibri {
namespace {

template <int Points>
COLIBRI_INLINE U32 look_up(const uint16_t* points, U32 pair) {
  using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
  Halves found{};
  COLIBRI_UNROLL for (int half = 0; half < 2 * kLanes; ++half) found[half] = points[((Halves)pair)[half]];
  return (U32)found;
}

}  // namespace
}  // namespace colibri
