// All that one model has on one GPU, and how its jitted functions find that.
#pragma once

#include <map>
#include <memory>

#include "../../../kernels/cpu/host_experts.h"
#include "../gpu/device_tier.h"
#include "../walk.h"
#include "courier.h"
#include "stream_link.h"

namespace colibri::cuda {

// As in library.py.
struct DeviceSetup {
  Launcher* launcher;
  Context context;
  const char* module;  // The one that has the courier's kernels.
  decltype(&colibri_compute_experts) compute_experts;
  int32_t instruction_set, threads;
  int32_t short_tokens;  // The most in a step whose experts the host may compute.
  int32_t wave_blocks;
  Staging staging;
  Rates* rates;
};

struct Device {
  Device(Tier& host, const DeviceSetup& setup, const DeviceLayout& layout)
      : setup(setup),
        link(setup.launcher->driver),
        tier(host, link, layout, setup.wave_blocks, *setup.rates),
        courier(*setup.launcher, setup.module, setup.staging),
        experts_of(layout.block_count) {}

  const DeviceSetup setup;
  StreamLink link;
  DeviceTier tier;
  Courier courier;
  std::vector<const HostExperts*> experts_of;  // For each block: the group that it belongs to, if it is an expert.
  Walk* walk = nullptr;
};

// A handler cannot read an operand without waiting for the GPU, so it is told a number, which is compiled in. The
// lowest that is free is taken, so that a function which one process has compiled serves the next.
Device& numbered_device(int32_t number);

}  // namespace colibri::cuda
