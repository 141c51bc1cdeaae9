// A Vulkan device's tier as C functions, for ctypes. library.py has their signatures.
#include "../../../kernels/exports.h"

#include "../walk.h"
#include "vulkan_tier.h"

namespace colibri::vk {
namespace {

VulkanTier& tier_at(DeviceTier* tier) { return *static_cast<VulkanTier*>(tier); }

// For a layer that Python takes by itself, with no walk.
class Lease {
 public:
  Lease(Lender& tier, const Blocks& blocks, Blocks ahead) : tier_(tier), ahead_(std::move(ahead)) {
    lease_again(blocks);
  }
  ~Lease() { tier_.unpin(held_), tier_.end_lease(); }

  const Blocks& held() const { return held_; }

  void lease_again(const Blocks& blocks) {
    std::vector<Use> uses;
    for (Block block : blocks) uses.push_back({block, 0});
    if (status == Taken::kBlocks) tier_.begin_lease(uses, ahead_), lease_more();
  }

  void lease_more() {
    constexpr double kLongWaitS = 60;
    tier_.unpin(held_);
    do status = tier_.take(held_, false, kLongWaitS);
    while (status == Taken::kNotYet);
  }

  Taken status = Taken::kBlocks;

 private:
  Lender& tier_;
  const Blocks ahead_;
  Blocks held_;
};

}  // namespace

// `walk` may be null.
COLIBRI_EXPORT const char* vulkan_tier_open(DeviceTier** tier, Tier* host, Walk* walk, const Setup* setup,
                                            const DeviceLayout* layout) {
  return guarded([&] {
    *tier = new VulkanTier(*host, *setup, *layout);
    if (walk) walk->borrow_from(**tier);
  });
}

COLIBRI_EXPORT const char* vulkan_tier_close(DeviceTier* tier, Tier* host, Walk* walk) {
  if (walk) walk->borrow_from(*host);
  delete tier;
  return nullptr;
}

COLIBRI_EXPORT const char* vulkan_tier_add_experts(DeviceTier* tier, const HostExperts* experts, int32_t program,
                                                   const Block* blocks, int32_t count) {
  return guarded([&] { tier_at(tier).add_experts(experts, program, {blocks, blocks + count}); });
}

COLIBRI_EXPORT const char* vulkan_tier_compute(DeviceTier* tier, Block first, int32_t size, const Block* blocks,
                                               int32_t count, const Block* ahead, int32_t ahead_count,
                                               const Choices* choices, Taken* outcome) {
  return guarded([&] {
    Lease lease(*tier, {blocks, blocks + count}, {ahead, ahead + ahead_count});
    tier_at(tier).compute(lease, first, size, *choices);
    *outcome = lease.status;
  });
}

COLIBRI_EXPORT const char* vulkan_tier_limit_imports(DeviceTier* tier, int64_t nbytes, int64_t* held_bytes) {
  return guarded([&] { *held_bytes = tier->limit_imports(nbytes); });
}

// The device's first failure, if it has had one.
COLIBRI_EXPORT const char* vulkan_tier_failure(DeviceTier* tier) { return tier_at(tier).link.failure(); }

}  // namespace colibri::vk
