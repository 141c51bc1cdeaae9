// A GPU's tier as C functions, for ctypes. library.py has their signatures.
#include "../../../kernels/exports.h"

#include "device_tier.h"

namespace colibri {

COLIBRI_EXPORT const char* gpu_rerank(DeviceTier* tier, Block first, int32_t count) {
  return guarded([&] { tier->rerank(first, count); });
}

COLIBRI_EXPORT const char* gpu_set_placing(DeviceTier* tier, Placing placing) {
  return guarded([&] { tier->set_placing(placing); });
}

COLIBRI_EXPORT const char* gpu_begin_lease(DeviceTier* tier, const Block* blocks, int32_t count, const Block* ahead,
                                           int32_t ahead_count) {
  std::vector<Use> uses;
  for (int32_t index = 0; index < count; ++index) uses.push_back({blocks[index], 0});
  return guarded([&] { tier->begin_lease(uses, {ahead, ahead + ahead_count}); });
}

// `blocks` has room for all of the lease.
COLIBRI_EXPORT const char* gpu_take(DeviceTier* tier, Block* blocks, int32_t* count, Taken* outcome, bool together,
                                    double timeout_s) {
  return guarded([&] {
    Blocks taken;
    *outcome = tier->take(taken, together, timeout_s);
    *count = std::copy(taken.begin(), taken.end(), blocks) - blocks;
  });
}

COLIBRI_EXPORT const char* gpu_unpin(DeviceTier* tier, const Block* blocks, int32_t count) {
  return guarded([&] { tier->unpin({blocks, blocks + count}); });
}

COLIBRI_EXPORT const char* gpu_end_lease(DeviceTier* tier) {
  return guarded([&] { tier->end_lease(); });
}

COLIBRI_EXPORT const char* gpu_land_all(DeviceTier* tier) {
  return guarded([&] { tier->land_all(); });
}

COLIBRI_EXPORT const char* gpu_keep_only(DeviceTier* tier, const Block* hot, int32_t count) {
  return guarded([&] { tier->keep_only({hot, hot + count}); });
}

}  // namespace colibri
