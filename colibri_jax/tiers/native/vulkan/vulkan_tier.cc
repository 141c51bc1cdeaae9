#include "vulkan_tier.h"

#include <map>

namespace colibri::vk {

VulkanTier::VulkanTier(Tier& host, const Setup& setup, const DeviceLayout& layout)
    : HasLink{ThreadLink(setup.device)},
      DeviceTier(host, link, layout, layout.block_count, unused_rates),
      setup_(setup),
      slab_of_(layout.slab_of),
      kinds_(layout.block_count) {
  set_placing(Placing::kMigrateOnly);
  if (!setup.device) give_up_device();
}

void VulkanTier::add_experts(const HostExperts* experts, int32_t program, const Blocks& blocks) {
  for (Block block : blocks) kinds_[block] = {experts, program}, mark_as_expert(block);
}

// All that the device has come with a lease's first blocks. They get a second pin, since the lease moves on.
Blocks VulkanTier::start_on_device(const Blocks& held, Block first, int32_t count, const Choices& choices) {
  Blocks blocks;
  std::vector<Group> groups;
  for (Block block : held) {
    if (is_on_host(block)) continue;
    const Kind& kind = kinds_[block];
    auto group = std::find_if(groups.begin(), groups.end(), [&](Group& each) { return each.experts == kind.experts; });
    if (group == groups.end())
      group = groups.insert(group, {kind.experts, kind.program, std::vector<Slot>(count, {0, kNoSlot})});
    group->slots[block - first] = {slab_of_[block], slot(block)};
    blocks.push_back(block);
  }
  pin_on_device(blocks);
  link.with_device([&](ExpertDevice& device) { device.start(std::move(groups), choices), is_started_ = true; });
  return blocks;
}

// What was started is waited for even if an upload has failed since, because it writes to the outputs.
bool VulkanTier::finish_on_device(const Blocks& blocks) {
  try {
    if (std::exchange(is_started_, false)) setup_.device->finish();
  } catch (const std::exception& error) {
    link.fail(error.what());
  }
  unpin(blocks);
  if (!link.has_failed()) return true;
  give_up_device();
  return blocks.empty();
}

void VulkanTier::compute_on_host(const Blocks& held, Block first, int32_t count, const Choices& choices) const {
  std::map<const HostExperts*, std::vector<const uint8_t*>> memories;
  for (Block block : held) {
    if (!is_on_host(block)) continue;
    memories.try_emplace(kinds_[block].experts, count).first->second[block - first] = host_memory(block);
  }
  for (const auto& [experts, memory] : memories) {
    setup_.compute_experts(setup_.instruction_set, setup_.threads, experts, memory.data(), count, choices.x,
                           choices.chosen, choices.tokens, choices.top_k, choices.outputs);
  }
}

}  // namespace colibri::vk
