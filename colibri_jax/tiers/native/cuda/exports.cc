// An NVIDIA GPU's tier as C functions, for ctypes. library.py has their signatures.
//
// The caller has made the GPU's context current.
#include "../../../kernels/exports.h"

#include "device.h"

namespace colibri::cuda {
namespace {

std::mutex numbering;
auto& devices = *new std::map<int32_t, std::unique_ptr<Device>>;  // Never freed: the driver may have ended by then.

}  // namespace

Device& numbered_device(int32_t number) {
  const std::lock_guard lock(numbering);
  return *devices.at(number);
}

// A number that is not negative is used again, for another layout.
COLIBRI_EXPORT const char* device_open(int32_t* number, DeviceTier** tier, Tier* host, const DeviceSetup* setup,
                                       const DeviceLayout* layout) {
  return guarded([&] {
    const std::lock_guard lock(numbering);
    if (*number < 0) {
      for (*number = 0; devices.count(*number);) ++*number;
    }
    *tier = nullptr;
    devices[*number].reset();
    devices[*number] = std::make_unique<Device>(*host, *setup, *layout);
    *tier = &devices[*number]->tier;
  });
}

COLIBRI_EXPORT const char* device_close(int32_t number) {
  const std::lock_guard lock(numbering);
  devices.erase(number);
  return nullptr;
}

COLIBRI_EXPORT const char* device_measure_link(int32_t number, DeviceAddress scratch, int64_t nbytes, double* bytes_s) {
  return guarded([&] { *bytes_s = numbered_device(number).courier.upload_bytes_s(scratch, nbytes); });
}

// `experts` must outlive the device.
COLIBRI_EXPORT const char* device_add_experts(int32_t number, const HostExperts* experts, const Block* blocks,
                                              int32_t count) {
  Device& device = numbered_device(number);
  for (const Block* block = blocks; block < blocks + count; ++block) {
    device.experts_of[*block] = experts;
    device.tier.mark_as_expert(*block);
  }
  return nullptr;
}

COLIBRI_EXPORT const char* device_lend_to(int32_t number, Walk* walk) {
  Device& device = numbered_device(number);
  (device.walk = walk)->borrow_from(device.tier);
  return nullptr;
}

}  // namespace colibri::cuda
