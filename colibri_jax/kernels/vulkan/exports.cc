// The Vulkan kernels as C functions, for ctypes. library.py has their signatures.
//
// Each gives null, or the words for a failure.
#include "../exports.h"
#include "experts.h"

namespace colibri::vk {
namespace {

Experts& experts_at(ExpertDevice* device) { return *static_cast<Experts*>(device); }

}  // namespace

// `count` is the room in `facts`, and then how much of it is filled.
COLIBRI_EXPORT const char* vulkan_list(Facts* facts, int32_t* count) {
  return guarded([&] {
    const std::vector<PhysicalDevice> devices = Loader::get().physical_devices();
    *count = std::min<int32_t>(*count, devices.size());
    for (int32_t index = 0; index < *count; ++index) facts[index] = facts_of(devices[index]);
  });
}

COLIBRI_EXPORT const char* vulkan_open(ExpertDevice** device, const Options* options, const Scratch* scratch,
                                       const SlabShape* shapes, int32_t count) {
  return guarded([&] { *device = new Experts(*options, *scratch, {shapes, shapes + count}); });
}

COLIBRI_EXPORT const char* vulkan_close(ExpertDevice* device) {
  delete device;
  return nullptr;
}

COLIBRI_EXPORT const char* vulkan_add_program(ExpertDevice* device, const Program* program, int32_t* number) {
  return guarded([&] { *number = experts_at(device).add(*program); });
}

COLIBRI_EXPORT const char* vulkan_fill(ExpertDevice* device, Slot slot, const uint8_t* block) {
  return guarded([&] { device->imports() ? device->import(slot, block) : device->copy(slot, block); });
}

COLIBRI_EXPORT const char* vulkan_compute(ExpertDevice* device, const HostExperts* experts, int32_t program,
                                          const Slot* slots, int32_t expert_count, const Choices* choices) {
  return guarded([&] {
    device->start({{experts, program, {slots, slots + expert_count}}}, *choices);
    device->finish();
  });
}

COLIBRI_EXPORT const char* vulkan_allocated_bytes(ExpertDevice* device, int64_t* nbytes) {
  *nbytes = experts_at(device).allocated_bytes();
  return nullptr;
}

}  // namespace colibri::vk
