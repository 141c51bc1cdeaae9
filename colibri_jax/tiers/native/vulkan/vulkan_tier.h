// A GPU's tier that also computes a layer's experts: those that the device has there, and meanwhile the others here.
#pragma once

#include "../gpu/device_tier.h"
#include "thread_link.h"

namespace colibri::vk {

// As in library.py.
struct Setup {
  ExpertDevice* device;  // Null if it could not be opened.
  decltype(&colibri_compute_experts) compute_experts;
  int32_t instruction_set, threads;
};

// The link must outlive the tier, and so be an earlier base.
struct HasLink {
  ThreadLink link;
  Rates unused_rates{};
};

class VulkanTier final : public HasLink, public DeviceTier {
 public:
  VulkanTier(Tier& host, const Setup& setup, const DeviceLayout& layout);

  // `experts` must outlive the tier. The program is not read for blocks that have no slab.
  void add_experts(const HostExperts* experts, int32_t program, const Blocks& blocks);

  // `lease` has begun on the picked ones of `count` blocks from `first` on, and is at its end when this returns. It has
  // `held()`, `lease_more()` and `lease_again(blocks)`, as a `Walk` has.
  template <typename Lease>
  void compute(Lease& lease, Block first, int32_t count, const Choices& choices) {
    const Blocks on_device = start_on_device(lease.held(), first, count, choices);
    for (; !lease.held().empty(); lease.lease_more()) compute_on_host(lease.held(), first, count, choices);
    if (finish_on_device(on_device)) return;
    for (lease.lease_again(on_device); !lease.held().empty(); lease.lease_more()) {
      compute_on_host(lease.held(), first, count, choices);
    }
  }

 private:
  struct Kind {
    const HostExperts* experts = nullptr;
    int32_t program = 0;
  };

  Blocks start_on_device(const Blocks& held, Block first, int32_t count, const Choices& choices);
  // False if the device has failed. The tier then lends from the host alone.
  bool finish_on_device(const Blocks& blocks);
  void compute_on_host(const Blocks& held, Block first, int32_t count, const Choices& choices) const;

  const Setup setup_;
  const int32_t* const slab_of_;
  std::vector<Kind> kinds_;  // For each block.
  bool is_started_ = false;
};

}  // namespace colibri::vk
